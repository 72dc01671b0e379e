"""By default a release holds none of the user's samples, and still proves itself."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import pipeline
from pipeline.conversion.release.golden.made_up_cases import made_up_cases
from pipeline.core.made_up import made_up_inputs
from pipeline.core.tolerance import Limits
from pipeline.runtime.golden_cases import read_case
from pipeline.runtime.judging.replay import signal_misses
from pipeline.runtime.preprocess.layout import Layout
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support.backend_graphs import graph, normal, signature_of
from tests.support.releases import rewritten
from tests.support.reports import command

random = np.random.default_rng(0)
BATCH = {"batch": [1, 4, 8]}
LEVEL, UNIT = np.float32([52_000, 2020, 0.003, -40] * 4), np.float32([9_000, 3, 0.001, 12] * 4)
TABLE = LEVEL + UNIT * normal(160, 16)
HEAD = "g = MatMul(z, w) h = Relu(g) s = MatMul(h, v)"


def tabular(ending="y = Sigmoid(s)", **more):
    text = f"""g (float[batch, 16] x) => (float[batch, 4] y) {{
        c = Sub(x, level) z = Div(c, unit) {HEAD} {ending} }}"""
    return graph(text, level=LEVEL, unit=UNIT, w=normal(16, 32) / 4, v=normal(32, 4) / 4, **more)


def images():
    text = """g (float[batch, 3, 24, 24] x) => (float[batch, 4] y) {
        c = Conv(x, k) r = Relu(c) p = GlobalAveragePool(r) h = Flatten(p) y = MatMul(h, v) }"""
    colours = 255 * random.random((160, 3, 1, 1)) + 20 * normal(160, 3, 24, 24)
    return graph(text, k=normal(32, 3, 3, 3) / 500, v=normal(32, 4)), {"x": np.float32(colours.clip(0, 255))}


def tokens():
    text = f"""g (int64[batch, n] input_ids, int64[batch, n] attention_mask) => (float[batch, 4] y) {{
        z = Gather(table, input_ids) {HEAD} f = Cast<to = 1>(attention_mask) m = Unsqueeze(f, last)
        kept = Mul(s, m) total = ReduceSum<keepdims = 0>(kept, one) count = ReduceSum<keepdims = 0>(m, one)
        y = Div(total, count) }}"""
    weights = {"table": normal(300, 16), "w": normal(16, 32) / 4, "v": normal(32, 4)}
    mask = np.arange(12) < random.integers(3, 13, (160, 1))
    data = {"input_ids": random.integers(1, 300, (160, 12)) * mask, "attention_mask": np.int64(mask)}
    return graph(text, last=np.int64([2]), one=np.int64([1]), **weights), data


def shared_level():
    """The answer lies in the differences between columns, and independent columns would saturate it."""
    text = f"""g (float[batch, 16] x) => (float[batch, 4] y) {{
        m = ReduceMean(x, one) z = Sub(x, m) {HEAD} y = Sigmoid(s) }}"""
    model = graph(text, one=np.int64([1]), w=normal(16, 32) / 4, v=normal(32, 4) / 4)
    return model, {"x": 100 * normal(160, 1) + normal(160, 16)}


MODELS = {
    "images": images,
    "tokens": tokens,
    "shared level": shared_level,
    "unscaled": lambda: (tabular(), {"x": TABLE}),
    "offset": lambda: (tabular("y = Add(s, base)", base=np.float32(290)), {"x": TABLE}),
    "boxes and scores": lambda: (
        tabular("p = Sigmoid(s) y = Mul(p, size)", size=np.float32([640, 640, 640, 1])),
        {"x": TABLE},
    ),
}


@pytest.fixture
def release_of(fleet, in_process):
    def run(model, data, precision="int8", dims=BATCH, **keys):
        onnx.save(model, fleet.folder / "net.onnx")
        np.savez(fleet.folder / "data.npz", **data)
        dims = dims | ({"n": [2, 12, 16]} if "input_ids" in data else {})
        entry = {"name": "net", "source": "net.onnx", "data": "data.npz", "dims": dims}
        fleet.models["net"] = entry | {"precisions": [precision]} | keys
        (row,) = fleet.run().variants
        assert row.status == "validated", row.error
        return fleet.out / row.release

    return run


def cases_of(release):
    return [read_case(path) for path in sorted(release.glob("golden/*.json"))]


def made_up_rows(release, name="x"):
    return np.concatenate([case.inputs[name] for case in cases_of(release)])


def with_last_layer(release, change):
    model = onnx.load(release / "model.onnx")
    (weight,) = (each for each in model.graph.initializer if sorted(each.dims) == [4, 32])
    values = numpy_helper.to_array(weight)
    changed = change(values.T).T if values.shape[0] == 4 else change(values)
    weight.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(changed, values.dtype), weight.name))
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_a_sound_int8_release_passes_and_a_wrong_one_fails(release_of, tmp_path, kind):
    model, data = MODELS[kind]()
    release = release_of(model, data)
    assert command("verify", release).stdout.startswith("passed")
    name, real = next(iter(data.items()))
    stored = b"".join(file.read_bytes() for file in release.rglob("*") if file.is_file())
    assert not any(sample.tobytes() in stored for sample in real)
    assert all(case.inputs[name].dtype == real.dtype for case in cases_of(release))

    faults = {
        "other weights": lambda weight: weight[::-1],
        "constant": np.zeros_like,
        "one constant column": lambda weight: weight * [1, 1, 1, 0],
    }
    for fault, change in faults.items():
        result = command("verify", rewritten(release, tmp_path / fault, with_last_layer(release, change)))
        assert result.exit_code == 1 and "computes otherwise" in result.stdout, fault


def test_masks_are_runs_of_tokens_and_ids_stay_in_the_table(release_of):
    cases = cases_of(release_of(*tokens(), "fp32"))
    masks = [case.inputs["attention_mask"] for case in cases]
    assert all(mask[:, 0].all() and (np.diff(mask) <= 0).all() for mask in masks)
    assert not all(mask.all() for mask in masks)
    assert 100 < max(case.inputs["input_ids"].max() for case in cases) < 300


@pytest.mark.parametrize("copies", [1, 40])
def test_a_lone_sample_gives_away_only_its_order_of_magnitude(release_of, copies):
    def made_up(sample):
        release = release_of(tabular(), {"x": np.repeat(sample[None], copies, 0)}, "fp32")
        assert command("verify", release).stdout.startswith("passed")
        return made_up_rows(release)

    np.testing.assert_array_equal(made_up(LEVEL), made_up(LEVEL[::-1] * np.float32(0.8)))


def test_neither_a_constant_column_nor_an_outlier_can_be_read_back(release_of):
    def made_up(constant, outlier):
        table = TABLE.copy()
        table[:, 0], table[7] = constant, outlier * np.abs(TABLE).max(0)
        return made_up_rows(release_of(tabular(), {"x": table}, "fp32", validation={"samples": 1}))

    np.testing.assert_array_equal(made_up(41_234.5, outlier=3), made_up(61_999, outlier=500))


def test_a_fixed_batch_of_one_gets_enough_cases_to_show_a_signal(release_of):
    for golden in ("synthetic", "validation"):
        release = release_of(tabular(), {"x": TABLE}, "fp32", {"batch": 1}, golden=golden)
        assert len(np.unique(made_up_rows(release), axis=0)) == 8


def test_inputs_that_depend_on_each_other_do_not_fail_the_model(release_of):
    text = """g (int64[batch] start, int64[batch] end) => (float[batch, 16] y) {
        days = Sub(end, start) y = Gather(table, days) }"""
    start = random.integers(0, 1000, 80)
    data = {"start": start, "end": start + random.integers(0, 7, 80)}
    release = release_of(graph(text, table=normal(7, 16)), data, "fp32")
    assert "Its 6 golden cases pass" in command("verify", release).stdout


def test_a_model_that_takes_only_its_real_inputs_is_published_and_not_called_proven(release_of, fleet):
    text = """g (float[batch, 16] x) => (float[batch, 16] y) {
        r = Round(x) d = Sub(x, r) a = Abs(d) e = Sub(tiny, a) s = Sqrt(e) y = Mul(s, x) }"""
    whole_numbers = np.float32(random.integers(5, 50, (40, 16)))
    release = release_of(graph(text, tiny=np.float32(0.01)), {"x": whole_numbers}, "fp32")
    assert "`verify` cannot prove it" in pipeline.read_report(fleet.out)["warnings"][0].as_py()[-1]
    result = command("verify", release)
    assert result.exit_code == 1 and "golden: validation" in result.stdout


def test_the_next_run_replaces_a_release_that_holds_samples(release_of, fleet):
    holding = release_of(tabular(), {"x": TABLE}, golden="validation")
    assert np.isin(made_up_rows(holding), TABLE).all()
    clean = release_of(tabular(), {"x": TABLE})
    assert ["hold samples" in command("verify", each).stdout for each in (holding, clean)] == [True, False]
    assert fleet.current("net/cpu/int8")["release"] == clean.name != holding.name
    assert not (made_up_rows(clean)[:, None] == TABLE).all(-1).any()


def test_where_a_variant_is_far_from_fp32_on_noise_its_own_answers_are_the_truth():
    layout = Layout(signature_of(tabular()))

    def exact(inputs):
        return {"y": inputs["x"]}

    def clipping(inputs):
        return {"y": inputs["x"].clip(-0.3, 0.3)}

    cases = made_up_cases([partial(made_up_inputs, layout.signature)], layout, exact, clipping, [])
    sound = [clipping(case.inputs) for case in cases]
    constant = [{"y": np.zeros_like(answer["y"])} for answer in sound]
    int8 = Limits(**DEFAULT_TOLERANCES["int8"])
    assert all(np.array_equal(case.outputs["y"], own["y"]) for case, own in zip(cases, sound, strict=True))
    assert not list(signal_misses(cases, sound, int8))
    (miss,) = signal_misses(cases, constant, int8)
    assert miss.endswith("above 0.85")


def test_variants_share_the_answers_of_fp32(release_of, fleet):
    release_of(*MODELS["unscaled"]())
    fleet.models["net"]["precisions"] = ["fp32", "int8", "fp16"]
    report = fleet.run()
    assert [row.precision for row in report.stages if (row.stage, row.outcome) == ("golden", "ran")] == [
        "fp16"
    ]
    expected = [
        [case.outputs["y"].tolist() for case in cases_of(fleet.out / row.release)] for row in report.variants
    ]
    assert expected[0] == expected[1] == expected[2]
    assert command("verify", fleet.out).exit_code == 0


def test_other_inputs_are_tried_only_for_a_variant_that_spoils_the_shared_ones():
    layout, calls = Layout(signature_of(tabular())), []
    plain = partial(made_up_inputs, layout.signature)
    ways = [lambda sizes, seed: {"x": 1000 * plain(sizes, seed)["x"]}, plain]

    def exact(inputs):
        calls.append(inputs)
        return {"y": inputs["x"]}

    def largest_input(variant):
        cases = made_up_cases(ways, layout, exact, variant, [], shared)
        return max(np.abs(case.inputs["x"]).max() for case in cases)

    shared = made_up_cases(ways, layout, exact, exact, [])
    calls.clear()
    assert largest_input(lambda inputs: {"y": inputs["x"].round()}) > 100 and not calls
    assert (
        largest_input(lambda inputs: {"y": np.where(inputs["x"] > 100, np.float32("inf"), inputs["x"])}) < 100
    )


def test_a_search_for_other_inputs_runs_no_case_twice():
    layout, calls = Layout(signature_of(tabular())), []
    plain = partial(made_up_inputs, layout.signature)
    ways = [plain, lambda sizes, seed: {"x": plain(sizes, seed)["x"] / 1000}]

    def model(limit, inputs):
        calls.append((limit, inputs["x"].tobytes()))
        return {"y": inputs["x"].clip(-limit, limit)}

    exact, variant = partial(model, np.inf), partial(model, 0.1)
    shared = made_up_cases(ways, layout, exact, exact, [])
    cases = made_up_cases(ways, layout, exact, variant, [], shared)
    assert len(calls) == len(set(calls)) == 4 * len(shared)
    assert all(np.array_equal(case.outputs["y"], case.inputs["x"]) for case in cases)
