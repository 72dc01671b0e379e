"""Scores against the limits under `quality`. Each function says what was missed, or returns None."""

from pipeline.core.scores import TaskScore
from pipeline.zoo.schema import Quality

# What a model that knows nothing may score, whatever the labels. Other shares have 0.
_WORTHLESS = {"auc": 0.55, "spearman": 0.1, "token_f1": 0.1, "map": 0.01, "wer": 1.0}
# Without `max_drop_from_current`: of a share, and of a score in any other unit as a part of the current one.
_MOST_DROP_OF_A_SHARE, _MOST_RELATIVE_DROP = 0.05, 0.25
_ROUNDING = 1e-9  # 0.98 - 0.97 is above 0.01


def past_the_bound(quality: Quality, score: float, guess: float | None = None) -> str | None:
    """`guess` is what a model that knows nothing may score on these labels."""
    name, bound, is_higher = quality.metric_name, quality.bound, quality.higher_is_better
    if bound is None:
        if guess is None and quality.is_a_share:
            guess = _WORTHLESS.get(name, 0)
        # Of two or three samples, a guess may be perfect too.
        if guess is None or _worse_by(quality, score, guess) < -_ROUNDING or (is_higher and score == 1):
            return None
        return f"{name} {score:.4g}, where an untrained model may have {guess:.4g}"
    if _worse_by(quality, score, bound) <= _ROUNDING:
        return None
    side = "below `quality.min`" if is_higher else "above `quality.max`"
    return f"{name} {_told_from(score, bound)}, {side} {bound:g}"


def past_max_drop(quality: Quality, score: TaskScore) -> str | None:
    if quality.max_drop is None or score.drop <= quality.max_drop + _ROUNDING:
        return None
    return (
        f"{score.metric} {score.score:.4g} where the original has {score.reference_score:.4g}: a drop of "
        f"{_told_from(score.drop, quality.max_drop)} ({interval_of(score)}), "
        f"above `quality.max_drop` {quality.max_drop:g}"
    )


def past_the_current(quality: Quality, score: float, current: float) -> str | None:
    limit = quality.max_drop_from_current
    if limit is None:
        limit = _MOST_DROP_OF_A_SHARE if quality.is_a_share else _MOST_RELATIVE_DROP * abs(current)
    if (drop := _worse_by(quality, score, current)) <= limit + _ROUNDING:
        return None
    return (
        f"{quality.metric_name} {score:.4g} where the current release has {current:.4g}: a drop of "
        f"{_told_from(drop, limit)}, above `quality.max_drop_from_current` {limit:.4g}"
    )


def interval_of(score: TaskScore) -> str:
    return f"95% interval {score.drop_low:.3g} to {score.drop_high:.3g}"


def _worse_by(quality: Quality, score: float, other: float) -> float:
    return other - score if quality.higher_is_better else score - other


def _told_from(figure: float, limit: float) -> str:
    """With enough digits that it does not look equal to the limit that it missed."""
    return format(figure, ".4g" if f"{figure:.4g}" != f"{limit:.4g}" else ".9g")
