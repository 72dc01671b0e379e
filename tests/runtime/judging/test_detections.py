from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.conversion.precision.search.goal import Deviation, Goal
from pipeline.conversion.precision.search.rehearsal import Rehearsal
from pipeline.conversion.validate.measure import summarize
from pipeline.core.batches import Batch
from pipeline.core.tolerance import Limits
from pipeline.runtime.golden_cases import GoldenCase
from pipeline.runtime.judging.comparison import Comparison
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.judging.replay import figures_on, proves_nothing, replay
from pipeline.runtime.judging.verdict import headline, judge_measured
from pipeline.zoo.schema import DEFAULT_TOLERANCES

ROWS, THRESHOLD = 10, 0.05
FP32, FP16, INT8 = (Limits(**DEFAULT_TOLERANCES[name]) for name in ("fp32", "fp16", "int8"))
seeded = settings(max_examples=15, derandomize=True, deadline=None)
seeds = st.integers(0, 2**32)


def detections(seed=0, used=6, images=4):
    """Boxes that lie apart. Each image's first is confident, and its last is at the threshold."""
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 30, (images, ROWS, 2)) + 150 * np.arange(ROWS)[:, None]
    scores = -np.sort(-random.uniform(0.1, 0.8, (images, ROWS)))
    scores[:, 0], scores[:, max(used - 1, 1)] = 0.95, THRESHOLD + random.uniform(0, 1e-3, images)
    found = {
        "boxes": np.concatenate([corners, corners + random.uniform(80, 100, corners.shape)], -1).astype("f"),
        "scores": scores.astype("f"),
        "labels": random.integers(0, 3, (images, ROWS)),
        "masks": random.random((images, ROWS, 5, 5), "f"),
    }
    return drop(found, slice(used, None))


def drop(found, rows, images=slice(None)):
    for name, array in found.items():
        array[images, rows] = -1 if name == "labels" else 0
    return found


def shuffled(found, seed=0):
    order = np.random.default_rng(seed).random(found["scores"].shape).argsort()
    return {name: array[np.arange(len(order))[:, None], order] for name, array in found.items()}


def batch(arrays, name=""):
    size = len(next(iter(arrays.values())))
    return Batch(name, arrays, size, size)


def missed(actual, expected, limits=FP32):
    metrics = summarize([(actual, batch(expected))])
    return " ".join(judge_measured(msgspec.json.decode(msgspec.json.encode(metrics), type=Metrics), limits))


def add(found, row, boxes, scores, labels):
    found["boxes"][:, row], found["scores"][:, row], found["labels"][:, row] = boxes, scores, labels


def duplicate(found):
    for row in range(3):
        add(
            found,
            -1 - row,
            found["boxes"][:, row] + 5,
            found["scores"][:, row] * 0.99,
            found["labels"][:, row],
        )


DAMAGE = {
    "missing": lambda found: drop(found, 0),
    "extra": lambda found: add(found, -1, (900, 0, 990, 90), 0.9, 1),
    "one far off": lambda found: np.add.at(found["boxes"], np.s_[:, 0], 60),
    "all a little off": lambda found: np.add.at(found["boxes"], np.s_[:, :6], 14),
    "relabelled": lambda found: np.add.at(found["labels"], np.s_[:, 0], 1),
    "not suppressed": duplicate,
    "rescored": lambda found: np.multiply.at(found["scores"], np.s_[:, :3], 0.6),
    "another's masks": lambda found: found.update(masks=np.roll(found["masks"], 1, axis=1)),
    "constant": lambda found: found.update({name: array[[0] * 4] for name, array in found.items()}),
    "nothing": lambda found: drop(found, slice(None)),
    "NaN": lambda found: np.add.at(found["boxes"], (0, 0), np.nan),
}


@seeded
@given(seeds, st.integers(2, ROWS))
def test_any_order_of_the_rows_is_exact(seed, used):
    expected = detections(seed, used)
    metrics = summarize([(shuffled(expected, seed), batch(expected))])
    assert judge_measured(metrics, FP32) == []
    worst = headline(metrics)
    assert (worst.matched_share, worst.relative_error, worst.top1_agreement) == (1, 0, None)
    assert metrics.outputs["masks"].detections == 4 * used


@pytest.mark.parametrize("damage", DAMAGE)
@seeded
@given(seed=seeds)
def test_each_kind_of_damage_fails_the_widest_tolerance(damage, seed):
    DAMAGE[damage](actual := detections(seed))
    assert missed(shuffled(actual, seed), detections(seed), INT8)


@seeded
@given(seeds)
def test_what_rounding_does_passes(seed):
    expected, at_the_threshold = detections(seed), drop(detections(seed), 5)
    assert not missed(at_the_threshold, expected) + missed(expected, at_the_threshold)
    last_place = detections(seed, ROWS)
    add(last_place, -1, (900, 0, 990, 90), THRESHOLD, 2)
    assert not missed(last_place, detections(seed, ROWS))
    near_tie = detections(seed)
    near_tie["boxes"][0, 0] += 14
    assert not missed(near_tie, expected)


def test_the_share_weighs_each_detection_by_its_score_above_the_cut():
    expected = detections(used=3, images=1)
    expected["scores"][0, :3] = 0.9, 0.5, 0.1
    actual = drop({name: array.copy() for name, array in expected.items()}, 1)
    for one, other in ((actual, expected), (expected, actual)):
        share = headline(summarize([(one, batch(other))])).matched_share
        assert share == pytest.approx(1 - (0.41 - 0.08 - 0.01) / (0.81 + 0.41 + 0.01))


@pytest.mark.parametrize(
    ("used", "damage"),
    [
        (2, lambda found: drop(found, 1)),
        (2, lambda found: np.add.at(found["labels"], np.s_[:, 1], 1)),
        (2, lambda found: add(found, 2, (900, 0, 990, 90), 0.8, 1)),
        (ROWS, lambda found: np.add.at(found["labels"], np.s_[:, 5:], 1)),
    ],
    ids=["missing", "relabelled", "extra", "relabelled in a full list"],
)
def test_the_lowest_score_is_no_excuse_where_all_are_confident(used, damage):
    actual, expected = (detections(used=used, images=16) for _ in range(2))
    actual["scores"][:, :used] = expected["scores"][:, :used] = 1
    damage(actual)
    assert "matched share" in missed(actual, expected, INT8)


def test_a_reference_without_detections_proves_nothing():
    nothing = detections(used=0)
    assert missed(nothing, nothing).count("no detection on any sample") == 1
    case, metrics = GoldenCase("opt", {}, nothing, 4), summarize([(detections(), batch(detections()))])
    case = replace(case, measured=figures_on([case], [nothing]), signal_errors={"boxes": 0})
    assert replay(case, nothing, metrics, FP32) == []
    assert proves_nothing(case, metrics, FP32)
    assert "matched share" in replay(case, detections(), metrics, FP32)[0]


def test_a_prefix_is_allowed_and_a_transformers_queries_keep_their_order():
    queries = {"a.logits": detections()["masks"], "b.masks": detections()["masks"]}
    actual, expected = (
        {f"a.{name}": array for name, array in found.items()} | queries
        for found in (shuffled(detections()), detections())
    )
    assert not missed(actual, expected)


@pytest.mark.parametrize(("score", "passes"), [(THRESHOLD + 0.002, True), (0.9, False)])
def test_a_lone_detection_is_judged_by_the_scores_of_the_validation_set(score, passes):
    lone, nothing = detections(used=1, images=1), detections(used=0, images=1)
    lone["scores"][0, 0] = score
    metrics = summarize([(detections(), batch(detections()))], cases=[(nothing, batch(lone, "min"))])
    assert (not judge_measured(metrics, FP16)) == passes
    for limits in (FP16, replace(FP16, min_matched_share=None)):  # as an older manifest has it
        assert (not replay(GoldenCase("other", {}, lone, 1), nothing, metrics, limits)) == passes


def test_a_release_that_was_measured_row_by_row_is_replayed_so():
    expected, rounded = detections(), detections()
    expected["boxes"][..., 2:] = expected["boxes"][..., :2]  # as centres and sizes may be
    rounded["boxes"] = expected["boxes"] + 4
    case = GoldenCase("opt", {}, expected, 4)
    in_order = Comparison(by_order=True)
    in_order.add(rounded, case.expected)
    metrics = msgspec.structs.replace(summarize([]), outputs=in_order.result())
    assert "match" in missed(rounded, expected, INT8)
    assert replay(case, rounded, metrics, INT8) == []
    assert replay(case, shuffled(rounded), metrics, INT8)


def test_the_search_amplifies_the_error_of_matched_rows():
    expected = [batch(detections())]

    def deviation(actual):
        return Deviation([actual], expected, Goal(FP16), Rehearsal(expected, expected).yardsticks)

    rounded = detections()
    rounded["scores"] *= 1.01
    ordered, mixed = deviation(rounded), deviation(shuffled(rounded))
    assert mixed.error == pytest.approx(ordered.error)
    assert mixed.is_safe(2)
    assert not mixed.is_safe(8)
    lossy = deviation(drop(rounded, 0, images=0))
    assert lossy.error > 10 * mixed.error
    assert lossy.missed()
    assert not lossy.missed(0.1)
