import numpy as np
import pytest

from pipeline.core.tolerance import Limits
from pipeline.runtime.golden_cases import GoldenCase
from pipeline.runtime.judging.figures import Figures, Metrics
from pipeline.runtime.judging.replay import figures_on, replay
from pipeline.zoo.schema import DEFAULT_TOLERANCES

INT8 = Limits(**DEFAULT_TOLERANCES["int8"])


def misses(expected, actual, usual=None, logits=()):
    """Of a case that came out exact when it was released."""
    case = GoldenCase("min", {}, {"y": expected}, len(expected))
    recorded = figures_on([case], [case.outputs], logits)
    metrics = Metrics(samples=1, outputs={"y": usual or Figures()}, shapes={"min": recorded})
    return replay(case, {} if actual is None else {"y": actual}, metrics, INT8)


def test_a_lone_score_near_zero_is_judged_by_the_outputs_usual_size():
    usual = Figures(rms_reference=1.0, rms_error=0.1)
    assert misses(np.float32([[0.01]]), np.float32([[0.19]]), usual) == []
    assert misses(np.float32([[0.01]]), np.float32([[0.22]]), usual) == [
        "output y has relative error 0.21, above 0.2"
    ]


def test_a_wrong_sample_does_not_hide_behind_a_large_one():
    expected = np.float32([[1000] * 16, [1] * 16])
    (miss,) = misses(expected, expected * np.float32([[1], [-1]]))
    assert "cosine" in miss


def test_logits_that_are_close_and_pick_other_classes_fail():
    expected = np.float32(np.eye(4, 16) * 2 - 10)
    rolled = np.roll(expected, 1, axis=1)
    assert misses(expected, rolled) == []
    assert misses(expected, rolled, logits=["y"]) == ["output y differs in 4 of 4 decisive top classes"]


def test_labels_must_be_equal_and_not_merely_close():
    labels = np.arange(900, 1000).reshape(1, 100)
    assert misses(labels, labels + (labels == 900)) == []
    assert misses(labels, labels + (labels < 910)) == ["output y differs in 10 of 100 values"]


@pytest.mark.parametrize("actual", [None, np.float32([[np.nan, 1]]), np.ones((1, 2)), np.float32([1, 1])])
def test_what_cannot_be_compared_fails(actual):
    assert len(misses(np.float32([[1, 1]]), actual)) == 1


def test_a_case_with_no_values_proves_nothing():
    assert misses(np.zeros((1, 0)), np.zeros((1, 0))) == ["has no output to compare"]
