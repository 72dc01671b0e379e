"""Fleets of adapters, from the zoo to the releases."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from peft import LoraConfig

import pipeline
from pipeline.conversion.checkpoint import loading
from pipeline.conversion.release.withdrawals import Withdrawal
from pipeline.core.variants import Variant
from pipeline.operations.rollback.variant import roll_back
from pipeline.reports.diff import compare
from pipeline.reports.thresholds import Thresholds
from pipeline.runtime.manifest import read_manifest
from pipeline.store import open_store
from tests.support.adapters import edit_settings, save_adapter, save_base
from tests.support.encoder_decoders import save_text_model
from tests.support.fleet import ran, statuses
from tests.support.generation import TEXTS, byte_tokenizer, save_decoder
from tests.support.hub import COMMIT

pytestmark = pytest.mark.usefixtures("in_process")
SIZES = {"validation": {"samples": 4}, "dims": {"batch": [1, 2, 2], "sequence": [2, 4, 8]}}


def save_classifier(folder, base, seed, **options):
    config = LoraConfig(task_type="SEQ_CLS", **options)
    return save_adapter(folder, base, "AutoModelForSequenceClassification", config, seed, num_labels=3)


def manifest_of(fleet, name):
    folder = f"models/{name}/cpu/fp32/{fleet.current(f'{name}/cpu/fp32')['release']}"
    return read_manifest(open_store(fleet.out), folder)


@pytest.mark.slow
def test_adapters_of_one_base_share_its_download_and_its_export(fleet, hub, tmp_path):
    base = save_base(tmp_path / "base", "BertModel")
    hub.files = {file.name: file.read_bytes() for file in base.iterdir()}
    trained = {
        "a": save_classifier(fleet.folder / "adapters/a", base, 1, r=2),
        "b": save_classifier(
            fleet.folder / "adapters/b", base, 2, r=4, use_dora=True, target_modules=["key"]
        ),
    }
    for name in trained:
        edit_settings(fleet.folder / "adapters" / name, base_model_name_or_path="org/net", revision="v2")
    fleet.models["all"] = {"name": "{match}", "source": "adapters/*/", **SIZES}
    assert not fleet.plan().problems

    report = fleet.run()

    assert set(statuses(report).values()) == {"validated"}, [row.error for row in report.variants]
    counts = {"fetch": 3, "adapt": 2, "describe": 1, "export": 1, "bind": 2}
    assert {stage: ran(report)[stage] for stage in counts} == counts
    assert sum(r.startswith("GET") and r.endswith("model.safetensors") for r in hub.requests) == 1
    assert any("/org/net/revision/v2" in request for request in hub.requests)
    inputs = {"input_ids": np.array([[2, 3, 4, 5]]), "attention_mask": np.ones((1, 4), np.int64)}
    for name, model in trained.items():
        expected = model(**{key: torch.tensor(array) for key, array in inputs.items()}).logits.detach()
        actual = pipeline.load(fleet.out / f"models/{name}/cpu/fp32")(inputs)["logits"]
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    source = manifest_of(fleet, "a").source
    assert source.files.keys() >= {"adapter_model.safetensors", ".base/model.safetensors"}
    assert source.base_commit == COMMIT
    assert not fleet.plan().to_run


@pytest.mark.slow
def test_a_changed_base_is_a_new_checkpoint_that_a_rollback_can_withdraw(fleet):
    base = save_base(fleet.folder / "base", "BertModel")
    save_classifier(fleet.folder / "adapter", base, 1)
    fleet.models["m"] = {"name": "m", "source": "adapter", "base": "base", **SIZES}
    [first] = (report := fleet.run()).variants

    save_base(base, "BertModel", seed=5)
    planned = {stage.stage: stage.reason for stage in fleet.plan().to_run}
    assert (planned["fetch"], planned["adapt"]) == (
        "source base: its files changed",
        "the checkpoint changed",
    )
    second = fleet.run()
    assert (ran(second)["bind"], ran(second)["export"]) == (1, 0)
    assert second.variants[0].release != first.release
    assert [change.inputs for change in compare([report], second, Thresholds()).changes] == [["source"]]

    roll_back(open_store(fleet.out), Variant("m", "cpu", "fp32"))
    fleet.run()
    assert first.release.endswith(fleet.current("m/cpu/fp32")["release"])
    save_classifier(fleet.folder / "adapter", base, 2)
    [third] = fleet.run().variants
    assert third.release not in (None, first.release, second.variants[0].release)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_2_SEQ_LM"])
def test_an_adapter_generates_as_it_did_unmerged(task, fleet, monkeypatch):
    base, is_decoder = fleet.folder / "base", task == "CAUSAL_LM"
    if is_decoder:  # its head is tied to the embedding, and has to stay as it was
        save_decoder(base, num_hidden_layers=1)
        auto, layers = "AutoModelForCausalLM", ["q_proj", "v_proj", "embed_tokens"]
    else:
        save_text_model(base, num_layers=1, num_decoder_layers=1)
        auto, layers = "AutoModelForSeq2SeqLM", ["q", "k", "v"]
    config = LoraConfig(task_type=task, r=2, target_modules=layers)
    trained = save_adapter(fleet.folder / "adapter", base, auto, config)
    (fleet.folder / "texts.txt").write_text("\n".join(TEXTS))
    fleet.models["m"] = {"name": "m", "source": "adapter", "base": "base", "task": "generate"}
    fleet.models["m"] |= {
        "data": {"validation": "texts.txt"},
        "dims": {"prompt": [1, 8, 48], "sequence": [2, 16, 56]},
    }
    loads = Mock(wraps=loading.load_transformer)
    monkeypatch.setattr(loading, "load_transformer", loads)

    report = fleet.run()

    [row] = report.variants
    assert row.status == "validated", row.error
    graphs = 1 if is_decoder else 3
    assert (ran(report)["export"], ran(report)["bind"]) == (graphs, graphs)
    # Only the exports and the binds: every stage that measures gets the adapter unmerged.
    assert sum(call.args[0].is_merged for call in loads.call_args_list) == 2 * graphs < loads.call_count
    prompt = byte_tokenizer()(TEXTS[1], return_tensors="pt").input_ids
    expected = trained.generate(input_ids=prompt, max_new_tokens=6)[0, len(prompt[0]) if is_decoder else 1 :]
    model = pipeline.load(fleet.out / "models/m/cpu/fp32")
    assert model.generate_ids([TEXTS[1]], max_new_tokens=6) == [expected.tolist()]


def test_a_base_that_is_not_on_the_hub_asks_for_base(fleet, hub):
    (fleet.folder / "adapter").mkdir()
    settings = '{"peft_type": "LORA", "base_model_name_or_path": "runs/final"}'
    (fleet.folder / "adapter/adapter_config.json").write_text(settings)
    hub.faults = {"runs/final": [404]}
    fleet.models["m"] = {"name": "m", "source": "adapter"}

    [row] = fleet.run().variants

    assert "hf://runs/final does not exist" in row.error
    assert "Set `base:`" in row.error


def test_withdrawing_an_adapter_withdraws_neither_its_base_nor_a_sibling():
    pair = {"adapter_model.safetensors": "a", ".base/model.safetensors": "b"}
    entry = Withdrawal("cpu", "fp32", "release", "inputs", pair, "graph")

    assert entry.has_checkpoint(pair, "other")
    assert not entry.has_checkpoint({"model.safetensors": "b"}, "other")
    assert not entry.has_checkpoint(pair | {"adapter_model.safetensors": "c"}, "other")
