"""Fleets of adapters, from the zoo to the releases."""

import numpy as np
import pytest
import torch
from peft import LoraConfig

import pipeline
from pipeline.core.variants import Variant
from pipeline.operations.rollback import roll_back
from pipeline.reports.diff import compare
from pipeline.reports.thresholds import Thresholds
from pipeline.runtime.manifest import read_manifest
from pipeline.store import open_store
from tests.support.adapters import edit_settings, save_adapter, save_base
from tests.support.fleet import ran, statuses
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


def test_a_base_that_is_not_on_the_hub_asks_for_base(fleet, hub):
    (fleet.folder / "adapter").mkdir()
    settings = '{"peft_type": "LORA", "base_model_name_or_path": "runs/final"}'
    (fleet.folder / "adapter/adapter_config.json").write_text(settings)
    hub.faults = {"runs/final": [404]}
    fleet.models["m"] = {"name": "m", "source": "adapter"}

    [row] = fleet.run().variants

    assert "hf://runs/final does not exist" in row.error
    assert "Set `base:`" in row.error
