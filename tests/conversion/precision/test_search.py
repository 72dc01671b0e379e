import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.conversion.graph.edit import set_constant
from pipeline.conversion.graph.passes import cleanup
from pipeline.conversion.graph.queries import constant, nodes_of
from pipeline.conversion.precision.search.fallback import MOST_ROUNDS, cheapest_cover, fall_back
from pipeline.conversion.precision.search.goal import Deviation, Goal
from pipeline.conversion.precision.search.rehearsal import Rehearsal
from pipeline.core.batches import Batch
from pipeline.core.tolerance import Limits
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support.precision import (
    Subject,
    is_dequantized,
    mlp,
    node,
    normal,
    parse,
    residual_net,
    rows,
    weights,
)


def outlier_channels():
    """Two input channels are a thousand times the others, and their weights a thousandth."""
    loudness = np.ones(32, np.float32)
    loudness[[3, 20]] = 1000
    data = ({"h0": normal(100, 32, seed=seed) * loudness} for seed in (0, 1))
    return mlp(w0=weights(32, 32) / loudness), *data


def fragile(width=16):
    """`fragile` takes the small difference of large inputs, which no scale can keep."""
    difference = np.concatenate([weights(width, 32), -weights(width, 32)])
    proto = parse(
        f"""(float[batch,{2 * width}] x) => (float[batch,32] y) {{
            fragile = MatMul(x, w0)\n wide = MatMul(fragile, w1)\n y = MatMul(wide, w2)
        }}""",
        w0=difference,
        w1=weights(32, 64),
        w2=weights(64, 32),
    )
    data = (
        {"x": np.tile(normal(100, width, seed=s) * 100, 2) + normal(100, 2 * width, seed=s)} for s in (0, 1)
    )
    return proto, *data


@pytest.mark.parametrize("dialect", ["tensorrt", "onnxruntime"])
def test_smoothing_saves_a_layer_with_outlier_channels(stages, dialect):
    subject = Subject(stages, *outlier_channels())
    lowered = subject.lower("int8", dialect)
    assert "smoothing" in lowered.info.style
    assert lowered.info.quantized_share == 1
    assert not subject.missed(lowered, "int8")


def test_a_graph_that_needs_no_smoothing_gets_none(stages):
    subject = Subject(stages, mlp(), {"h0": normal(100, 32)})
    assert "Mul" not in {n.op_type for n in subject.graph(subject.lower("int8"))}


def test_bias_correction_is_kept_where_it_lowers_the_error(stages):
    w = weights(32, 32)
    w[:, 0] = 8  # coarsens every other weight, and meets an input that is always zero
    data = (
        {"h0": (normal(100, 32, seed=seed) * 0.2 + 1) * (np.arange(32) > 0).astype("f4")} for seed in (0, 1)
    )
    arguments = (mlp(depth=1, w0=w), *data)
    plain = Subject(stages, *arguments, {"search": False}, settings={"method": "max"})
    tuned = Subject(stages, *arguments)
    errors = [s.metrics(s.lower("int8")).outputs["h1"].relative_error for s in (plain, tuned)]
    assert "bias correction" in tuned.lower("int8").info.style
    assert errors[1] < errors[0] / 2


def test_only_the_layer_that_breaks_the_tolerance_returns_to_float(stages):
    subject = Subject(stages, *fragile())
    lowered = subject.lower("int8")
    table = rows(lowered)
    assert [row["dtype"] for row in table.values()] == ["fp16", "int8", "int8"]
    assert "of the error" in table["fragile"]["reason"]
    assert table["fragile"]["error"] > 10 * table["wide"]["error"] > 0
    assert lowered.info.quantized_share == pytest.approx(0.8)
    assert not subject.missed(lowered, "int8")


def test_too_small_a_share_is_rejected_with_an_account(stages):
    rejection = Subject(stages, *fragile(width=128)).lower("int8").info.rejection
    assert re.search(r"only 33% of the work.*min_quantized_share is 0.5.*cosine.*fragile \(100%\)", rejection)


@pytest.mark.parametrize(
    "options", [{"keep_float": ("*",)}, {"tolerance": {"max_relative_error": 1e-6, "min_quantized_share": 0}}]
)
def test_a_float_model_is_never_passed_off_as_int8(stages, options):
    lowered = Subject(stages, mlp(), {"h0": normal(50, 32)}, **options).lower("int8")
    assert lowered.info.quantized_share == 0
    assert lowered.info.rejection


def test_without_the_search_everything_is_quantized_and_the_layer_is_named(stages):
    subject = Subject(stages, *fragile(), {"search": False})
    lowered = subject.lower("int8")
    assert lowered.info.quantized_share == 1
    assert subject.missed(lowered, "int8")
    assert re.search(r"lower stage, in fragile \(error \+[\d.]+\)\.", subject.diagnose(lowered, "int8"))


def test_with_nothing_to_try_the_float_graph_is_not_rehearsed(stages):
    subject = Subject(stages, *fragile(), {"search": False}, settings={"method": "max"})
    table = rows(subject.lower("int8"))
    assert table["fragile"]["error"] > 10 * table["wide"]["error"] > 0
    [stage] = (stage for stage in stages.ran if stage.name == "rehearse")
    assert not Rehearsal.load(stages.folder(stages.call(stage))).expected[0].arrays


def test_the_search_never_sees_the_validation_data(stages):
    proto, calibration, validation = fragile()
    for data in (validation, {"x": validation["x"] * 2}):
        Subject(stages, proto, calibration, data).lower("int8")
    assert [stage.name for stage in stages.ran].count("quantize") == 1


def test_the_search_holds_a_users_metric(stages, tmp_path):
    (tmp_path / "gate.py").write_text(
        "def worst(outputs, reference):\n    return abs(outputs['h3'] - reference['h3']).mean()\n"
    )
    arguments = (mlp(), {"h0": normal(100, 32)}, {"h0": normal(100, 32, seed=1)})
    shares = []
    for limit in (1.0, 0.002):
        metric = {"function": f"{tmp_path}/gate.py:worst", "max": limit}
        shares.append(Subject(stages, *arguments, {"metric": metric}).lower("int8").info.quantized_share)
    assert shares[0] == 1 > shares[1]


def test_a_pass_that_changes_the_numbers_is_named(stages, monkeypatch):
    def fold_wrongly(model):
        (layer,) = (n for n in nodes_of(model, "Gemm") if "fc1" in n.name)
        set_constant(layer, 1, -constant(layer.inputs[1]), "w")
        return 1

    monkeypatch.setattr(cleanup, "CLEANUP_PASSES", (*cleanup.CLEANUP_PASSES, fold_wrongly))
    subject = Subject(stages, mlp(), {"h0": normal(20, 32)})
    assert "at the fold_wrongly pass, in fc1 (" in subject.diagnose(subject.lower("fp16"), "fp16")


def test_an_export_that_differs_from_the_model_is_named(stages):
    subject, other = (
        Subject(stages, mlp(w1=weights(32, 32, seed=s)), {"h0": normal(20, 32)}) for s in (5, 6)
    )
    subject.prepared = replace(subject.prepared, reference=other.prepared.reference)
    assert "at the export stage" in subject.diagnose(subject.lower("fp32"), "fp32")


layer_tables = st.lists(st.tuples(st.integers(0, 100), st.integers(1, 50)), min_size=1, max_size=7)


@given(layer_tables, st.floats(0, 1))
def test_the_cover_suffices_and_is_within_twice_the_cheapest(table, part):
    errors, costs = (dict(enumerate(column)) for column in zip(*table, strict=True))
    amount = part * sum(errors.values())
    subsets = (c for size in range(len(table) + 1) for c in itertools.combinations(errors, size))
    cheapest = min(sum(costs[k] for k in c) for c in subsets if sum(errors[k] for k in c) >= amount)
    cover = cheapest_cover(errors, costs, amount)
    assert sum(errors[key] for key in cover) >= amount
    assert sum(costs[key] for key in cover) <= 2 * cheapest


def test_falling_back_is_bounded_and_survives_misleading_sensitivities():
    truth = {key: 2.0 ** -(key / 4) for key in range(40)}
    guesses = {key: error * (3 if key % 3 else 0.3) for key, error in truth.items()}

    def slack(floats):
        return (0.5 / (sum(error for key, error in truth.items() if key not in floats) or 1e-9)) ** 0.5

    attempts = fall_back(guesses, dict.fromkeys(truth, 1), slack(()), slack)
    assert len(attempts) <= 2 * MOST_ROUNDS + 1
    assert min(len(attempt.floats) for attempt in attempts if attempt.slack >= 1) <= 20  # 15 is the least


@pytest.mark.parametrize("between", ["LeakyRelu(first)", "AveragePool<kernel_shape=[2,2]>(first)"])
def test_the_cpu_form_does_not_round_an_output_that_the_scheme_had_to_spare(stages, between):
    loudness = np.where(np.arange(16) == 3, 1000, 1).astype(np.float32)[:, None, None]
    proto = parse(
        f"""(float[batch,16,4,4] x) => (float[batch,16,?,?] y) {{
            first = Conv(x, w0)\n h = {between}\n y = Conv(h, w1)
        }}""",
        w0=weights(16, 16, 1, 1) * loudness[:, None],
        w1=weights(16, 16, 1, 1, seed=1) / loudness,
    )
    subject = Subject(stages, proto, {"x": normal(60, 16, 4, 4)})
    lowered = subject.lower("int8", "onnxruntime")
    assert lowered.info.quantized_share == 1
    assert "run in float" in lowered.info.warnings[0]
    assert not subject.missed(lowered, "int8")


@pytest.mark.parametrize("dialect", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize(("keep_float", "multiplications"), [((), 0), (("stem",), 0), (("y",), 1)])
def test_between_convolutions_smoothing_folds_into_the_weights(stages, dialect, keep_float, multiplications):
    loudness = np.where(np.arange(16) == 3, 300, 1).astype(np.float32)
    subject = Subject(stages, residual_net(loudness), {"x": normal(40, 16, 8, 8)}, keep_float=keep_float)
    lowered = subject.lower("int8", dialect)
    graph = subject.graph(lowered)
    assert "smoothing" in lowered.info.style
    assert [n.op_type for n in graph].count("Mul") == multiplications
    assert is_dequantized(node(graph, "Add", "join").inputs[1])
    assert [name for name, row in rows(lowered).items() if row["dtype"] != "int8"] == list(keep_float)
    assert not subject.missed(lowered, "int8")


def test_a_change_that_happened_to_spare_the_close_calls_is_not_safe():
    expected = np.stack([np.repeat([1.2, 30], 20), np.zeros(40)], 1).astype(np.float32)
    actual = expected + np.stack([np.repeat([0, 1.5], 20), np.zeros(40)], 1).astype(np.float32)
    goal = Goal(Limits(**DEFAULT_TOLERANCES["int8"]), ["y"])
    outcome = Deviation([{"y": actual}], [Batch("", {"y": expected}, 40, 40)], goal, {})
    assert not outcome.missed(1)
    assert not outcome.is_safe(1)
    assert outcome.is_safe(0.7)


def test_smoothing_on_few_samples_leaves_room_for_unseen_ones(stages):
    loudness = np.exp(normal(32, seed=5) * 1.5)
    data = ({"h0": normal(count, 32) * loudness} for count in (64, 256))
    proto = mlp(depth=1, w0=weights(32, 32) / loudness)
    subject = Subject(stages, proto, *data, {"max_relative_error": 0.02})
    lowered = subject.lower("int8")
    assert "smoothing" in lowered.info.style
    assert lowered.info.quantized_share == 1
    assert not subject.missed(lowered, "int8")


@pytest.mark.parametrize(("wrong", "is_safe"), [(2, True), (18, False)])
def test_an_output_of_labels_has_a_margin_too(wrong, is_safe):
    labels = np.arange(1000) + 1000
    changed = labels + (np.arange(1000) < wrong)
    goal = Goal(Limits(**DEFAULT_TOLERANCES["int8"]))
    outcome = Deviation([{"y": changed}], [Batch("", {"y": labels}, 1000, 1000)], goal, {})
    assert not outcome.missed()
    assert outcome.is_safe(1.1) == is_safe


@pytest.mark.parametrize(("changed", "is_chance"), [(0, True), (1, True), (2, False)])
def test_one_changed_class_among_few_samples_is_put_down_to_chance(changed, is_chance):
    expected = normal(40, 50, scale=30)
    expected[:, :2] = 100 + normal(40, 1, scale=30) + [102, 100]
    actual = expected.copy()
    actual[:changed, 1] += 3
    goal = Goal(Limits(**DEFAULT_TOLERANCES["int8"]), ["y"])
    outcome = Deviation([{"y": actual}], [Batch("", {"y": expected}, 40, 40)], goal, {})
    assert (bool(outcome.missed()), outcome.is_within_chance()) == (changed > 0, is_chance)
