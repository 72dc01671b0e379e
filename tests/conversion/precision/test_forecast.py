"""Forecasts from a few samples, against the drop on very many."""

import math

import numpy as np
import pytest
from scipy import special

from pipeline.conversion.precision.rebatch import Rebatcher
from pipeline.conversion.precision.search.fallback import most_within
from pipeline.conversion.precision.search.forecast import Forecast
from pipeline.conversion.precision.search.rehearsal import Question, with_labels
from pipeline.conversion.quality.metrics.own import OwnMetric
from pipeline.conversion.quality.metrics.scoring import scorer_for
from pipeline.core.batches import Batch
from pipeline.core.signature import DimRange, Signature, TensorSpec
from tests.support.precision import normal


def room(scorer, max_drop, reference, error, labels):
    question = Question("", {"y": reference}, len(labels), len(labels), {}, labels)
    return Forecast(scorer, max_drop).room([question], lambda factor: [{"y": reference + factor * error}])


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_hundred_samples_foresee_a_drop_of_under_one_in_a_hundred(has_labels):
    logits, error = normal(100_000, 10, scale=3), normal(100_000, 10, seed=1, scale=0.3)
    chances = special.softmax(logits, axis=1)
    labels = (logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(axis=1)
    drop = (chances.max(axis=1) - chances[np.arange(len(logits)), (logits + error).argmax(axis=1)]).mean()
    assert 0.003 < drop < 0.01
    rooms = [
        room(
            scorer_for("accuracy"), drop, logits[few], error[few], labels[few] if has_labels else [None] * 100
        )
        for few in np.arange(1000).reshape(10, 100)
    ]
    assert 0.8 < np.median(rooms) < 1.25
    assert min(rooms) > 0.5 and max(rooms) < 2


def test_a_metric_with_units():
    labels, error = normal(200, scale=100), normal(200, seed=1, scale=10)
    drop = math.hypot(100, 10) - 100
    assert room(scorer_for("rmse"), drop, labels * 0, error, labels) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(("metric", "label"), [("rmse", None), ("auc", 1)])
def test_samples_that_say_nothing_hold_nothing_back(metric, label):
    assert room(scorer_for(metric), 0.01, normal(20), normal(20, seed=1), [label] * 20) == math.inf


def test_a_function_that_refuses_magnified_outputs_gets_them_as_they_are():
    def log_of_chance(outputs, labels):
        return math.log(outputs["y"].min())

    chances, scorer = np.full(20, 0.5), OwnMetric("own", function=log_of_chance)
    assert room(scorer, math.log(2) / 16, chances, -chances / 2, [1] * 20) == pytest.approx(0.25)


def test_labels_follow_their_samples_into_other_batches():
    signature = Signature((TensorSpec("x", "float32", ("batch", 2)),), ({"batch": DimRange(3, 4, 5)},))
    rebatcher, x = Rebatcher(signature), np.repeat(np.arange(40, dtype="f4")[:, None], 2, axis=1)
    origin = [Batch("", {"x": rows}, 3, 4) for rows in np.split(x, 10)]
    labels = [batch.arrays["x"][:3, 0].tolist() for batch in origin]
    questions = with_labels(rebatcher.batches(rebatcher.subset(origin, 21)), origin, labels, rebatcher)
    assert sum(len(each.labels) for each in questions) == 21
    assert all(each.labels == each.inputs["x"][: each.count, 0].tolist() for each in questions)


def test_the_most_within_a_budget_leaves_harmless_layers_and_at_least_one():
    costs = dict.fromkeys("abcd", 1) | {"a": 5}
    assert most_within({"a": 9, "b": 3, "c": 1, "d": 0}, costs, budget=4) == {"b", "c"}
    assert len(most_within(dict.fromkeys("abcd", 1), costs, budget=99)) == 3
