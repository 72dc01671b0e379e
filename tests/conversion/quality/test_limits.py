"""The limits alone, on counts of right answers, where the true verdict is a matter of whole numbers."""

from hypothesis import given
from hypothesis import strategies as st

from pipeline.conversion.quality.gates import past_the_bound, past_the_current
from pipeline.zoo.schema import Quality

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
