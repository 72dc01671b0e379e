import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.conversion.validate.measure import summarize
from pipeline.core.batches import Batch
from pipeline.core.tolerance import Limits
from pipeline.runtime.judging.figures import OutputPart
from pipeline.runtime.judging.verdict import headline, judge_measured
from pipeline.zoo.schema import DEFAULT_TOLERANCES

INT8 = Limits(**DEFAULT_TOLERANCES["int8"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def pairs(actual, expected, size=8, axis=0, name="y", label=""):
    for start in range(0, expected.shape[axis], size):
        rows = range(start, min(start + size, expected.shape[axis]))
        ours, theirs = (np.take(array, rows, axis) for array in (actual, expected))
        yield {name: ours.astype(theirs.dtype)}, Batch(label, {name: theirs}, len(rows), len(rows))


def figures(actual, expected, **options):
    return summarize(pairs(actual, expected, **options)).outputs["y"]


def missed(actual, expected, tolerance=INT8, **options):
    return "\n".join(judge_measured(summarize(pairs(actual, expected, **options)), tolerance))


@given(st.integers(1, 30), st.integers(1, 40), st.floats(-300, 300))
def test_it_is_the_worst_columns_error_over_its_spread_whatever_the_offset(width, size, offset):
    scales = np.geomspace(0.1, 100, width)
    expected = offset + normal(200, width) * scales
    error = normal(200, width, seed=1) * scales * np.linspace(0.2, 0.05, width)
    worst = np.max(np.sqrt(np.mean(error**2, 0)) / expected.std(0))
    assert figures(expected + error, expected, size=size).signal_error == pytest.approx(worst, rel=0.05)


@pytest.mark.parametrize("precision", DEFAULT_TOLERANCES)
@pytest.mark.parametrize("samples", [2, 8, 256])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: 0.95 + 1e-3 * x[:, 0],
        lambda x: 290 + 0.1 * x,
        lambda x: 1e4 + x[:, :3],
        lambda x: x - 1e4,
        lambda x: 48.8566 + 3e-4 * np.sign(x - np.median(x, 0)),
        lambda x: 1000 * normal(32, seed=9) + x,
        lambda x: (np.arange(len(x) * 32).reshape(-1, 32) != 5).astype(np.int64),
    ],
    ids=["probability", "offset", "large offset", "at a mask", "latitude", "pattern", "labels"],
)
def test_a_constant_answer_never_passes(precision, samples, model):
    expected = model(normal(samples, 32))
    constant = np.broadcast_to(np.median(expected, 0), expected.shape)
    if expected.dtype.kind == "i":
        constant = np.ones_like(expected)
    assert "signal error" in missed(constant, expected, Limits(**DEFAULT_TOLERANCES[precision]))


@pytest.mark.parametrize(
    ("shape", "batch_axis", "axis"),
    [((64, 5), 0, 1), ((64, 5, 30), 0, 1), ((64, 30, 5), 0, 2), ((64, 3, 5, 4, 4), 0, 2), ((7, 64, 5), 1, 2)],
)
def test_scores_beside_boxes_are_judged_on_their_own_scale_on_any_axis(shape, batch_axis, axis):
    is_score = (np.arange(5) == 4).reshape([-1 if each == axis else 1 for each in range(len(shape))])
    expected = np.where(is_score, sigmoid(normal(*shape)), 320 + 200 * normal(*shape))
    wrong = np.where(is_score, sigmoid(normal(*shape, seed=1)), expected)
    sound = expected + np.where(is_score, 0.01, 5) * normal(*shape, seed=2)

    assert figures(wrong, expected, axis=batch_axis).relative_error < 0.001
    assert f"at index 4 of axis {axis}" in missed(wrong, expected, axis=batch_axis)
    assert not missed(sound, expected, axis=batch_axis)


@pytest.mark.parametrize(
    "score",
    [lambda x: sigmoid(x - 5), lambda x: sigmoid(8 * x - 18), lambda x: np.maximum(x - 1.5, 0), np.ones_like],
    ids=["small", "seldom high", "mostly zero", "constant"],
)
def test_a_score_that_is_lost_beside_prices_is_seen(score):
    expected = np.stack([1e5 * np.exp(normal(256)), score(normal(256, seed=1))], 1)
    assert "at index 1 of axis 1" in missed(expected * [1, 0], expected)


@pytest.mark.parametrize(
    ("column", "error"),
    [(0, 0.02), (0.7, 0.01), (1000, 0.25), (5 + 1e-5 * normal(256), 0.002), (1e-9 * normal(256), 1e-7)],
    ids=["zero", "constant", "large constant", "almost constant", "dead"],
)
def test_a_column_that_hardly_varies_causes_no_rejection(column, error):
    expected = normal(256, 20)
    expected[:, 3] = column
    actual = expected + 0.05 * normal(256, 20, seed=1)
    actual[:, 3] = column + error
    assert figures(actual, expected).signal_error < 0.07


@pytest.mark.parametrize("samples", [1, 2, 3, 5, 8, 20, 256])
@pytest.mark.parametrize(
    "head",
    [
        lambda x: x - 7,
        lambda x: np.maximum(x - np.linspace(-1, 4, 1000, dtype="f4"), 0),
        lambda x: np.exp(3 * x) / np.exp(3 * x).sum(1, keepdims=True),
        lambda x: np.where(normal(*x.shape, seed=5) > 1, np.float32(-1e9), x),
    ],
    ids=["logits", "sparse features", "softmax", "masked"],
)
def test_one_of_a_thousand_columns_is_not_rejected_by_chance(samples, head):
    x = normal(samples, 1000)
    assert "signal" not in missed(head(x + 0.04 * normal(samples, 1000, seed=1)), head(x))


@pytest.mark.parametrize(("columns", "loss", "passes"), [(1, 0.5, True), (30, 0.5, False), (1, 1, False)])
def test_of_many_columns_a_few_may_be_somewhat_worse_and_none_may_be_lost(columns, loss, passes):
    expected = normal(256, 1000)
    assert ("signal" not in missed(expected * (1 - loss * (np.arange(1000) < columns)), expected)) == passes


@pytest.mark.parametrize("mask", [-1e4, -65504, -1e8, -1e9, -3e38])
def test_masked_values_do_not_hide_the_others(mask):
    is_masked = normal(64, 10, seed=5) > 1
    expected, wrong = (is_masked * np.float32(mask) + normal(64, 10, seed=seed) for seed in (0, 1))
    assert "signal error" in missed(wrong, expected)
    assert "signal error" not in missed(np.where(is_masked, np.float32(mask), expected), expected)


def test_an_output_that_never_varies_is_judged_by_its_size():
    expected = np.tile(290 + normal(32), (40, 1))
    assert figures(expected * 1.001, expected).signal_error == pytest.approx(0.001, rel=0.01)


def test_fp32s_own_rounding_is_forgiven():
    expected = 1 + 2e-5 * normal(64, 8)
    assert figures(expected * (1 + 3e-7 * normal(64, 8, seed=1)), expected).signal_error < 0.001


def test_a_channel_is_followed_through_sequences_of_any_length():
    def batches(loss):
        for length in (3, 9, 5, 9, 20):
            expected = normal(8, length, 6) * np.float32([100, 100, 0.1, 100, 100, 100])
            yield from pairs(expected * [1, 1, 1 - loss, 1, 1, 1], expected)

    found = summarize(batches(0.5)).outputs["y"]
    assert found.signal_error == pytest.approx(0.5, rel=0.15)
    assert found.worst_part == OutputPart(axis=2, index=2)


@pytest.mark.parametrize(("samples", "length"), [(1, 1), (1, 6), (16, 40)])
@pytest.mark.parametrize(("noise", "passes"), [(0.05, True), (1.5, False)])
def test_a_corner_is_judged_by_the_scales_of_the_validation_set(samples, length, noise, passes):
    usual, corner = 290 + normal(64, 6, 20), 290 + normal(samples, length, 20, seed=1)
    case = pairs(corner + noise * normal(*corner.shape, seed=2), corner, size=samples, label="max")
    misses = judge_measured(summarize(pairs(usual, usual), cases=case), INT8)
    assert [miss[:42] for miss in misses] == (
        [] if passes else ["at the max shape, output y has signal erro"]
    )


@pytest.mark.parametrize(("name", "shown"), [("output", 0.75), ("sentence_embedding", None)])
def test_a_classifier_shows_its_agreement_without_being_listed_as_logits(name, shown):
    expected = np.eye(4, dtype=np.float32)
    assert headline(summarize(pairs(expected[[0, 1, 2, 0]], expected, name=name))).top1_agreement == shown


@pytest.mark.parametrize("sizes", [[5] * 8, [8, 8, 8, 5]])
def test_columns_are_not_taken_for_samples_where_a_batch_has_as_many(sizes):
    def calls():
        for seed, size in enumerate(sizes):
            rows = normal(3 * size, 5, seed=seed)
            expected = np.hstack([320 + 200 * rows[:, :4], sigmoid(rows[:, 4:])])
            yield {"y": expected * np.float32([1, 1, 1, 1, 0])}, Batch("", {"y": expected}, size, size)

    assert "at index 4 of axis 1" in "".join(judge_measured(summarize(calls()), INT8))


@pytest.mark.parametrize("size", [5e-4, 2e-5])
def test_each_of_a_few_quantities_counts_however_small_its_unit(size):
    expected = np.stack([290 + 10 * normal(256), 0.5 * normal(256, seed=1), size * normal(256, seed=2)], 1)
    assert "at index 2 of axis 1" in missed(expected * [1, 1, 0], expected)
    assert not missed(expected + 0.05 * expected.std(0) * normal(256, 3), expected)


def test_a_class_that_is_never_likely_may_round_to_zero():
    scores = np.exp(normal(256, 4) * [1, 1, 1, 0.2] - [0, 0, 0, 10])
    expected = scores / scores.sum(1, keepdims=True)
    assert not missed(expected.round(3), expected)


def test_a_language_models_logits_are_judged_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("pipeline.runtime.judging.signal._MOST_POSITIONS", 1 << 15)
    expected = normal(4, 1024, 1000)
    actual = expected * (np.arange(1000, dtype="f4") != 7).astype("f4")
    tracemalloc.start()
    found = summarize(pairs(actual, expected, size=1), cases=pairs(actual[:1], expected[:1], label="max"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.outputs["y"].worst_part == OutputPart(axis=2, index=7)
    assert found.outputs["y"].signal_error > 0.5
    assert peak < 10 * expected[0].nbytes
