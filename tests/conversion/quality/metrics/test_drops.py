import numpy as np
import pytest
from scipy import stats

from pipeline.conversion.quality.metrics.interval import half_width
from pipeline.conversion.quality.metrics.own import OwnMetric
from pipeline.core.errors import ModelError
from tests.support.scoring import classified, compare, reduced


@pytest.mark.parametrize("metric", ["accuracy", "top5", "f1", "auc", "log_loss"])
def test_worse_is_positive_whichever_way_a_metric_runs(metric):
    logits, labels = classified(120, 6)
    drop = compare(metric, -logits, logits, labels)
    assert 0 < drop.low < drop.drop < drop.high
    assert drop.drop == pytest.approx(abs(drop.score - drop.reference_score))
    assert drop.is_conclusive() and drop.is_conclusive(0.001)


def test_probabilities_that_rounding_pushed_past_one_are_not_taken_for_logits():
    labels = np.arange(20) % 2
    chances = (0.01 + 0.99 * labels).astype("f4")
    assert compare("accuracy", chances * 1.001, chances, labels).score == 1


def test_the_same_samples_give_the_same_interval():
    logits, labels = classified()
    other = logits + classified(seed=1)[0]
    assert compare("accuracy", other, logits, labels) == compare("accuracy", other, logits, labels, size=16)


@pytest.mark.parametrize(("samples", "is_enough"), [(1, False), (50, False), (400, True)])
def test_samples_that_all_agree_prove_only_as_much_as_their_number(samples, is_enough):
    logits, labels = classified(samples)
    drop = compare("accuracy", logits, logits, labels)
    assert drop.drop == 0
    assert drop.high >= stats.binomtest(0, samples).proportion_ci().high
    assert drop.is_conclusive(0.01) == drop.is_conclusive() == is_enough


def test_a_rare_class_leaves_many_samples_too_few():
    labels = (np.arange(1000) < 3).astype(int)
    logits = (labels - 0.5).astype("f4")
    assert compare("accuracy", logits, logits, labels).is_conclusive(0.01)
    assert not compare("f1", logits, logits, labels).is_conclusive(0.01)


@pytest.mark.parametrize(("samples", "lost", "gained"), [(30, 0.05, 0), (200, 0.02, 0), (2000, 0.05, 0.03)])
def test_the_interval_holds_the_true_drop_and_is_not_needlessly_wide(samples, lost, gained):
    random = np.random.default_rng(0)
    changes = random.choice([1, -1, 0], (300, samples), p=[lost, gained, 1 - lost - gained])
    reach = np.array(
        [half_width(lambda kept, row=row: row[kept].mean(), samples, 20, 1 / samples) for row in changes]
    )
    assert (np.abs(changes.mean(axis=1) - (lost - gained)) <= reach).mean() >= 0.93
    assert reach.mean() < 2 * 1.96 * changes.std() / np.sqrt(samples)


def test_pairing_cancels_what_the_samples_have_in_common():
    labels = np.random.default_rng(0).normal(size=1000)
    reference = np.zeros(1000, "f4")
    drop = compare("rmse", reference + 0.01, reference, labels)
    assert drop.high - drop.low < 0.01  # either score alone is uncertain by 0.09


def test_a_function_may_fail_on_a_part_of_the_set_but_not_on_all_of_it():
    logits, labels = classified(40)
    labels[:] = np.arange(40) == 0
    scorer = OwnMetric("rare", function=lambda outputs, labels: 1 / int(labels.sum()))
    rows = reduced(scorer, logits, labels)
    assert scorer.compare(rows, rows).high > 0
    with pytest.raises(ModelError, match="The metric rare failed: ZeroDivisionError"):
        scorer.score(rows[1:])
