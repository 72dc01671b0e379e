"""A decoder from its folder to a release, and the gate that steps it through its cache."""

import copy
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import pipeline
from pipeline.conversion import recipe
from pipeline.core.tasks import Generate
from pipeline.reports.diff import compare
from pipeline.reports.thresholds import Thresholds
from pipeline.runtime.checkout import check_out
from pipeline.runtime.judging.replay import replay
from pipeline.runtime.runners.shared_cache import SharedCache
from pipeline.runtime.verify import verify
from pipeline.store import open_store
from tests.support.fleet import CPU, Fleet, InProcess, ran, rtx, statuses
from tests.support.generation import save_decoder

pytestmark = pytest.mark.slow

SECRET = "<b>Zelda</b>"
WORDS = ["fleet", "sails", "at", "dawn", "and", "nobody", "knows", "why", "three", "ships"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    fleet = Fleet(folder / "fleet", cpu=CPU, gpu=rtx("sm89"))
    save_decoder(fleet.folder / "chat", num_hidden_layers=1)
    draw = np.random.default_rng(0)
    texts = [" ".join([SECRET, *draw.choice(WORDS, draw.integers(3, 8))]) for _ in range(20)]
    (fleet.folder / "texts.txt").write_text("\n".join(texts))
    common = {"source": "chat", "task": "generate", "data": "texts.txt"}
    fleet.models["chat"] = {"name": "chat", **common, "targets": ["cpu"], "precisions": ["fp32", "fp16"]}
    fleet.models["engine"] = {"name": "engine", **common, "targets": ["gpu"], "precisions": ["fp32"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.fleet.run.RayExecutor", executor := InProcess(folder / "node"))
        fleet.executor, fleet.planned, fleet.report = executor, fleet.plan(), fleet.run()
        yield fleet


@pytest.fixture
def again(converted):
    """The same output, and a zoo of the model on a CPU in fp32 that a test may change."""
    fleet = copy.copy(converted)
    fleet.models = {"chat": converted.models["chat"] | {"precisions": ["fp32"]}}
    return fleet


def rows_of(report):
    return {str(row.variant): row for row in report.variants}


def test_a_decoder_is_proved_through_its_cache(converted):
    report = converted.report
    assert statuses(report) == {
        "chat/cpu/fp32": "validated",
        "chat/cpu/fp16": "validated",
        "engine/gpu/fp32": "built",
    }, [row.error for row in report.variants]
    exact, narrow, engine = map(rows_of(report).get, ("chat/cpu/fp32", "chat/cpu/fp16", "engine/gpu/fp32"))
    assert max(exact.kl, engine.kl) < 1e-9 < narrow.kl < 0.002
    assert exact.top1_agreement == 1
    assert exact.perplexity == pytest.approx(exact.reference_perplexity, rel=1e-5)
    assert exact.tokens_compared == narrow.tokens_compared > 100
    assert min(exact.tokens_per_second, narrow.tokens_per_second, narrow.speedup) > 0
    assert (engine.tokens_per_second, engine.speedup, engine.validated_on) == (None, None, None)
    assert exact.continuations[1::3] == exact.continuations[2::3] != []

    with pipeline.load(converted.out / "models/chat/cpu/fp32") as release:
        manifest = release.manifest
        assert release.generate([exact.continuations[0]], max_new_tokens=20) == [exact.continuations[1]]
    assert isinstance(manifest.task, Generate)
    assert manifest.tolerance.max_kl == 0.0001
    cases = {
        "steps through the cache",
        "left-padded batch",
        "largest batch",
        "longest prompt",
        "fullest cache",
    }
    assert manifest.task_metrics.shapes.keys() == cases


def test_genai_takes_a_batch_that_is_padded_on_the_right(converted):
    import onnxruntime_genai as genai

    folder = converted.out / rows_of(converted.report)["chat/cpu/fp32"].release
    model, prompts = genai.Model(str(folder)), ["a", "Once upon", "It was a dark and stormy night, and"]
    tokens, settings = genai.Tokenizer(model).encode_batch(prompts), genai.GeneratorParams(model)
    settings.set_search_options(batch_size=3)
    generator = genai.Generator(model, settings)
    generator.append_tokens(tokens.as_numpy())
    for _ in range(8):
        generator.generate_next_token()
    with pipeline.load(folder) as release:
        expected = release.generate_ids(prompts, max_new_tokens=8)
    assert [generator.get_sequence(row)[-8:].tolist() for row in range(3)] == expected


def test_a_release_for_a_cpu_loads_in_genai(converted):
    import onnxruntime_genai as genai  # conftest.py has turned its telemetry off

    cpu, gpu = (
        converted.out / rows_of(converted.report)[name].release
        for name in ("chat/cpu/fp32", "engine/gpu/fp32")
    )
    assert not (gpu / "genai_config.json").exists()
    model = genai.Model(str(cpu))
    prompt = genai.Tokenizer(model).encode("three ships").tolist()
    with pipeline.load(cpu) as release:
        assert "genai_config.json" in release.manifest.files
        ours = release.generate_ids("three ships", max_new_tokens=12)
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(prompt)
    for _ in ours:
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == prompt + ours


def test_the_users_text_is_in_the_report_and_in_no_release(converted):
    page = (converted.out / "runs" / converted.report.run_id / "report.html").read_text()
    assert "Zelda" in page
    assert SECRET not in page
    releases = [file for file in (converted.out / "models").rglob("*") if file.is_file()]
    assert not [file for file in releases if b"Zelda" in file.read_bytes()]


def test_verify_replays_its_calls(converted):
    found = {
        each.subject: each.kind for each in verify(open_store(str(converted.out))) if each.kind != "note"
    }
    assert (found["chat/cpu/fp32"], found["chat/cpu/fp16"]) == ("passed", "passed")
    assert found["engine/gpu/fp32"] in ("graph only", "passed")


def test_golden_calls_catch_another_next_token(converted):
    folder = f"models/chat/cpu/fp16/{converted.current('chat/cpu/fp16')['release']}"
    with check_out(open_store(str(converted.out)), folder) as release:
        cases, manifest = release.golden_cases("model"), release.manifest
    assert len(cases) == 2
    for case in cases:
        wrong = case.outputs | {"logits": np.roll(case.outputs["logits"], 1, axis=-1)}
        missed = replay(case, wrong, manifest.graphs["model"].metrics, manifest.tolerance)
        assert [miss for miss in missed if "mean KL divergence" in miss]


def test_a_plan_foresees_the_gate_and_then_nothing(converted):
    gates = [stage for stage in converted.planned.to_run if (stage.model, stage.stage) == ("engine", "check")]
    assert (len(gates), converted.planned.problems) == (2, {})
    assert not converted.plan().to_run


def test_to_generate_breaks_the_callers_of_one_pass(again):
    generating, again.models = again.models["chat"] | {"name": "switched"}, {}
    again.onnx_model("switched", targets=["cpu"], precisions=["fp32"])
    assert again.run().ok
    again.models["switched"] = generating
    [row] = again.run().variants
    assert (row.status, row.deployed_error) == ("rejected", None)
    assert "it was one pass, and now generates" in row.error


def test_a_changed_tolerance_only_judges_again(again):
    again.models["chat"]["tolerance"] = {"fp32": {"max_kl": 0.00005}}
    report = again.run()
    assert statuses(report) == {"chat/cpu/fp32": "validated"}
    assert not ran(report)


def test_only_the_weights_of_a_decoder_are_quantized(again):
    again.models["chat"] |= {"precisions": ["int8", "int4"], "targets": ["cpu", "gpu"]}
    report = again.run()
    assert statuses(report) == {
        f"chat/{target}/{precision}": status
        for target, status in (("cpu", "validated"), ("gpu", "built"))
        for precision in ("int8", "int4")
    }, [row.error for row in report.variants]
    for target in ("cpu", "gpu"):
        wide, narrow = (rows_of(report)[f"chat/{target}/{precision}"] for precision in ("int8", "int4"))
        assert 0 < wide.kl < 0.002 < narrow.kl < 0.1
        assert wide.quantized_share == narrow.quantized_share == 1
    assert [row.stage for row in report.stages].count("quantize") == 2


def test_diff_sees_a_kl_that_grew(converted):
    worse = replace(converted.report, variants=[replace(row, kl=0.001) for row in converted.report.variants])
    [first, *_] = compare([converted.report], worse, Thresholds()).regressions
    assert first.regressions[0].startswith("mean KL divergence")


def with_constant(file, prefix, value):
    """Every input whose name starts so is taken to hold only this value."""
    model = onnx.load(file, load_external_data=False)
    added = []
    for given in (each for each in model.graph.input if each.name.startswith(prefix)):
        name, constant = given.name, helper.make_tensor("", given.type.tensor_type.elem_type, [1], [value])
        for node in model.graph.node:
            node.input[:] = [f"{name}/wrong" if each == name else each for each in node.input]
        added += [
            helper.make_node("Shape", [name], [f"{name}/shape"]),
            helper.make_node("ConstantOfShape", [f"{name}/shape"], [f"{name}/wrong"], value=constant),
        ]
    nodes = [*added, *map(copy.deepcopy, model.graph.node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, file)


@pytest.mark.parametrize(
    ("ignored", "value", "miss"),
    [
        ("past_key_values", 0, "mean KL divergence"),
        ("position_ids", 0, "mean KL divergence"),
        ("attention_mask", 1, "at the left-padded batch, the next token has mean KL divergence"),
    ],
)
def test_a_graph_that_ignores_an_input_is_rejected(again, monkeypatch, tmp_path, ignored, value, miss):
    sound_lower = recipe.lower

    async def lower(*arguments):
        lowered, cache = await sound_lower(*arguments), again.executor.cache
        for path, blob in lowered.artifact.files.items():
            cache.download(blob, tmp_path / "sound")
            (tmp_path / path).write_bytes((tmp_path / "sound").read_bytes())
            (tmp_path / "sound").unlink()
        with_constant(tmp_path / "model.onnx", ignored, value)
        return replace(lowered, artifact=cache.add_folder(tmp_path))

    monkeypatch.setattr(recipe, "lower", lower)
    before = again.current("chat/cpu/fp32")
    [row] = again.run().variants
    assert (row.status, row.deployed_error, row.warnings) == ("rejected", None, [])
    assert miss in row.error
    assert again.current("chat/cpu/fp32") == before


def test_a_runner_that_gives_generate_the_wrong_logits_is_not_published(again, monkeypatch):
    sound_extend = SharedCache.extend

    def extend(cache, runner, inputs, *, last_only):
        return sound_extend(cache, runner, inputs, last_only=False)[:, : 1 if last_only else None]

    monkeypatch.setattr(SharedCache, "extend", extend)
    again.models = {"first": again.models["chat"] | {"name": "first", "validation": {"samples": 16}}}
    [row] = again.run().variants
    assert (row.status, row.release) == ("failed", None)
    assert "last logits change when they are fetched alone" in row.error


def test_a_deployed_release_is_held_to_a_tighter_max_kl(again):
    again.models["chat"] |= {
        "source": "gone",
        "precisions": ["fp16"],
        "tolerance": {"fp16": {"max_kl": 1e-12}},
    }
    [row] = again.run().variants
    assert "above max_kl" in row.deployed_error


def test_without_data_only_fp32_is_proved(again):
    again.models = {"blind": again.models["chat"] | {"name": "blind", "precisions": ["fp32", "fp16"]}}
    del again.models["blind"]["data"]
    rows = rows_of(again.run())
    assert (rows["blind/cpu/fp32"].status, rows["blind/cpu/fp32"].validation_data) == ("validated", "random")
    assert "fp16 cannot be proved on made-up inputs" in rows["blind/cpu/fp16"].error


def test_chats_go_through_the_chat_template(again):
    chats = [[{"role": "user", "content": f"Say {word} and nothing else"}] for word in WORDS[:2]]
    (again.folder / "chats.jsonl").write_text(
        f"{json.dumps({'id': 'a', 'messages': chats[0]})}\n{json.dumps(chats[1])}"
    )
    again.models = {"chats": again.models["chat"] | {"name": "chats", "data": {"validation": "chats.jsonl"}}}
    [row] = again.run().variants
    assert row.status == "validated", row.error
    assert sorted(prompt[:15] for prompt in row.continuations[::3]) == ["user: Say fleet", "user: Say sails"]
