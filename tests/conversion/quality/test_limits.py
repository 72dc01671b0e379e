"""The limits alone, on counts of right answers, where the true verdict is a matter of whole numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.conversion.quality.gates import past_the_bound, past_the_current
from pipeline.conversion.quality.metrics.scoring import scorer_for
from pipeline.zoo.schema import Quality
from tests.support.scoring import classified, reduced

COUNTS = st.integers(0, 1000)


@given(current=COUNTS, allowed=COUNTS, beyond=st.integers(-1, 1))
def test_a_drop_of_just_the_limit_passes_whichever_way_the_metric_runs(current, allowed, beyond):
    new = current - allowed - beyond
    for metric, score in (("accuracy", lambda right: right / 1000), ("wer", lambda right: 1 - right / 1000)):
        quality = Quality(metric=metric, max_drop_from_current=allowed / 1000)
        assert bool(past_the_current(quality, score(new), score(current))) == (beyond > 0)


def test_the_default_limits_fit_the_metrics_unit():
    assert past_the_current(Quality(), 0.89, 0.95) and not past_the_current(Quality(), 0.9, 0.95)
    rmse = Quality(metric="rmse")
    assert past_the_current(rmse, 0.013, 0.01) and not past_the_current(rmse, 1200, 1000)
    assert not past_the_bound(rmse, 0) and not past_the_bound(Quality(metric="wer"), 0)
    assert past_the_bound(Quality(metric="wer"), 1) and past_the_bound(Quality(metric="auc"), 0.5)


def test_a_near_miss_does_not_look_equal_to_its_limit():
    assert past_the_bound(Quality(min=0.9), 0.899999) == "accuracy 0.899999, below `quality.min` 0.9"


def is_refused(metric, outputs, labels):
    rows = reduced(scorer := scorer_for(metric), outputs, labels)
    return bool(past_the_bound(Quality(metric=metric), scorer.score(rows), scorer.guess(rows)))


@pytest.mark.parametrize(
    "metric", ["accuracy", "top5", "f1", "auc", "log_loss", "rmse", "spearman", "mean_iou"]
)
def test_answers_that_know_nothing_of_their_samples_are_refused_by_default(metric):
    outputs, labels = classified(800)
    if metric in ("rmse", "spearman"):
        outputs = labels + outputs[:, 0]
    if metric == "mean_iou":
        outputs, labels = outputs.reshape(20, 4, 10, 8).transpose(0, 3, 1, 2), labels.reshape(20, 4, 10)
    assert not is_refused(metric, outputs, labels)
    assert is_refused(metric, np.random.default_rng(0).permutation(outputs), labels)
    assert is_refused(metric, np.ones_like(outputs), labels)


def test_a_model_that_finds_a_rare_class_is_no_guess_though_never_saying_it_scores_higher():
    labels, found = np.arange(1000) < 10, np.arange(1000) < 40
    assert not is_refused("accuracy", found.astype(int), labels)
    assert is_refused("accuracy", np.zeros(1000, int), labels)
    assert not is_refused("accuracy", found.astype(int), np.zeros(1000, int))
    assert not is_refused("accuracy", np.arange(2), np.arange(2))


def test_the_log_loss_of_a_guess_is_that_of_each_classs_share():
    labels = np.array([[1, 1], [0, 1], [0, 0], [0, 0]])
    shares = np.tile(labels.mean(axis=0), (4, 1))
    rows = reduced(scorer := scorer_for("log_loss"), shares, labels)
    assert scorer.guess(rows) == pytest.approx(scorer.score(rows))
