"""The gate: metrics against a tolerance. Whatever was not measured has not passed."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from pipeline.core.tolerance import Limits, MetricBounds
from pipeline.runtime.judging.figures import (
    MIN_COSINE_VALUES,
    Figure,
    Figures,
    Metrics,
    finite,
    output_called,
)

# A row of these is no row of class scores, so its largest value means nothing.
_NOT_CLASSES = re.compile("embed|feature|hidden|pool|box", re.IGNORECASE)


@dataclass(frozen=True)
class Headline:
    """The worst output's figures on the validation set. None where some output has no such figure."""

    cosine: float | None = None
    relative_error: float | None = None
    signal_error: float | None = None
    top1_agreement: float | None = None
    matched_share: float | None = None


def headline(*metrics: Metrics) -> Headline:
    """Of one graph, or of all that a model has."""
    named = [output for each in metrics for output in each.outputs.items()]
    outputs = [figures for _, figures in named]
    logits = [figures for figures in outputs if figures.logits]
    rows = [each for name, each in named if each.top1_agreement is not None and not _NOT_CLASSES.search(name)]

    def worst(pick: Callable[..., float], figures: Iterable[Figure]) -> float | None:
        values = list(map(finite, figures))
        return None if None in values else pick(values, default=None)

    return Headline(
        worst(min, (each.cosine for each in outputs)),
        worst(max, (each.relative_error for each in outputs)),
        worst(max, (each.signal_error for each in outputs)),
        worst(min, (each.top1_agreement for each in logits or rows)),
        worst(min, (each.matched_share for each in outputs if each.matched_share is not None)),
    )


def judge(metrics: Metrics, limits: Limits) -> list[str]:
    """What was missed, in words. Empty is a pass.

    A graph of a model that generates has a few short calls, so its limits are those of a single call.
    """
    unmeasured = [] if metrics.shapes else ["nothing was compared at the min, opt and max shapes"]
    if limits.max_kl is None:
        return judge_measured(metrics, limits) + unmeasured
    of_a_call = replace(limits, max_kl=most_kl_of_one_call(limits), min_top1_agreement=None)
    return _judge_samples(metrics, of_a_call) + _judge_cases(metrics, limits) + unmeasured


def judge_measured(metrics: Metrics, limits: Limits) -> list[str]:
    """The verdict on the samples, and on those corner cases that the metrics have."""
    return _judge_samples(metrics, limits) + _judge_cases(metrics, limits)


def _judge_samples(metrics: Metrics, limits: Limits) -> list[str]:
    missed = judge_outputs(metrics.outputs, limits)
    return missed + (_judge_metric(metrics.metric, limits.metric) if limits.metric else [])


def _judge_cases(metrics: Metrics, limits: Limits) -> list[str]:
    missed = []
    for case, outputs in metrics.shapes.items():
        for name in metrics.outputs | outputs:
            figures = outputs.get(name, Figures(problem="is missing"))
            misses = _judge_case(figures, metrics.outputs.get(name, Figures()), limits)
            missed += [f"at the {case} shape, {output_called(name)} {miss}" for miss in misses]
    return missed


def judge_outputs(outputs: Mapping[str, Figures], limits: Limits) -> list[str]:
    if not outputs:
        return ["no sample was compared with the reference"]
    missed = [
        f"{output_called(name)} {miss}" for name, each in outputs.items() for miss in _judge_set(each, limits)
    ]
    if limits.min_top1_agreement is not None and not any(each.problem for each in outputs.values()):
        missed += _judge_top1(outputs, limits.min_top1_agreement)
    return missed


def _judge_set(figures: Figures, limits: Limits) -> Iterator[str]:
    if not figures.values:
        yield from _nothing_compared(figures)
        return
    yield from _judge_kl(figures, limits.max_kl)
    if limits.by_kl_alone:
        return
    yield from _judge_matches(figures, least_matched_share(limits))
    yield from _judge_distance(figures, limits)
    yield from _judge_signal(figures, limits.max_signal_error)
    limit = "min_decisive_agreement", limits.min_decisive_agreement
    if figures.unequal_values is not None:
        # Labels and indices are right or wrong: class 900 is no closer to 901 than to 3.
        yield from held("share of equal values", 1 - figures.unequal_values / figures.values, *limit)
    elif figures.logits and figures.decisive_samples:
        yield from held("decisive agreement", figures.decisive_agreement, *limit)
    elif figures.logits:
        for miss in held("top-1 agreement", figures.top1_agreement, *limit):
            yield f"{miss} (the reference is decisive on no sample, so all of them count)"


def _judge_kl(figures: Figures, limit: float | None) -> Iterator[str]:
    if figures.logits and limit is not None:
        yield from held("mean KL divergence", figures.kl, "max_kl", limit)


def most_kl_of_one_call(limits: Limits) -> float | None:
    """A few tokens scatter far around the mean, while a broken graph is off by whole nats."""
    return limits.max_kl and max(limits.max_kl, min(10 * limits.max_kl, 1.0))


def _nothing_compared(figures: Figures) -> Iterator[str]:
    """A detector's boxes speak for its other outputs."""
    if figures.detections is None:
        yield figures.problem or "is empty for every sample, so nothing was compared"
    elif figures.matched_share is not None and figures.detections:
        yield f"matches none of the reference's {figures.detections} detections"
    elif figures.matched_share is not None:
        yield (
            "has no detection on any sample in the reference itself, so nothing was proved. "
            "Give the model validation images in which it finds something"
        )


def least_matched_share(limits: Limits, *, of_one_batch: bool = False) -> float:
    least = limits.min_decisive_agreement if limits.min_matched_share is None else limits.min_matched_share
    return 2 * least - 1 if of_one_batch else least


def _judge_matches(figures: Figures, least: float) -> Iterator[str]:
    if figures.matched_share is not None:
        for miss in held("matched share", figures.matched_share, "min_matched_share", least):
            yield f"{miss} (detections are missing, extra, moved or of another label)"


def _judge_case(figures: Figures, validation: Figures, limits: Limits) -> Iterator[str]:
    """One batch is too few samples for a rate of agreement, so it is held to the distances."""
    if figures.problem:
        yield figures.problem
    yield from _judge_matches(figures, least_matched_share(limits, of_one_batch=True))
    if not (values := figures.values):
        return
    yield from _judge_kl(figures, most_kl_of_one_call(limits))
    if limits.by_kl_alone:
        return
    limits = _for_few_samples(limits, validation, figures.samples or 0)
    if values >= MIN_COSINE_VALUES:
        yield from _judge_distance(figures, limits)
    else:
        # A lone score may happen to lie near zero: its error is taken relative to the output's usual size.
        size = max(figures.rms_reference or 0, validation.rms_reference or 0)
        error = figures.rms_error and (figures.rms_error / size if size else None)
        yield from held("relative error", error, "max_relative_error", limits.max_relative_error)
    if figures.unequal_values is None:
        yield from _judge_signal(figures, limits.max_signal_error)
    elif figures.unequal_values > math.ceil(values * (1 - limits.min_decisive_agreement)):
        yield f"differs from the reference in {figures.unequal_values} of {values} values"


def _for_few_samples(limits: Limits, validation: Figures, samples: int) -> Limits:
    """The limits are on a mean, which single samples scatter around whatever their shape.

    So a case may reach three standard errors past the validation set's mean, and at most twice the error
    that the tolerance allows.
    """
    cosine, error = finite(validation.cosine), finite(validation.relative_error)
    if cosine is None or error is None or not samples:
        return limits
    scatter = 1 + 3 * (validation.error_spread or 0) / math.sqrt(samples)
    gap, limit, signal = 1 - limits.min_cosine, limits.max_relative_error, limits.max_signal_error
    return replace(
        limits,
        min_cosine=min(limits.min_cosine, 1 - min((1 - cosine) * scatter, 4 * gap)),
        max_relative_error=max(limit, min(error * math.sqrt(scatter), 2 * limit)),
        max_signal_error=signal and signal * (1 + 1 / math.sqrt(samples)),
    )


def _judge_distance(figures: Figures, limits: Limits) -> Iterator[str]:
    yield from held("cosine", figures.cosine, "min_cosine", limits.min_cosine)
    yield from held("relative error", figures.relative_error, "max_relative_error", limits.max_relative_error)


def _judge_signal(figures: Figures, limit: float | None) -> Iterator[str]:
    if limit is None:
        return
    where = f" at index {part.index} of axis {part.axis}" if (part := figures.worst_part) else ""
    for miss in held("signal error", figures.signal_error, "max_signal_error", limit):
        yield f"{miss} (the error{where}, over how much the output varies there between samples)"


def _judge_top1(outputs: Mapping[str, Figures], limit: float) -> Iterator[str]:
    """On the logits; where none are named, on each output that has a row of scores for each sample."""
    names = [name for name, figures in outputs.items() if figures.logits]
    names = names or [name for name, figures in outputs.items() if figures.top1_agreement is not None]
    if not names:
        yield "min_top1_agreement cannot be measured: no output holds class scores. List one under `logits:`"
    for name in names:
        for miss in held("top-1 agreement", outputs[name].top1_agreement, "min_top1_agreement", limit):
            yield f"{output_called(name)} {miss}"


def _judge_metric(value: float | None, bounds: MetricBounds) -> list[str]:
    if value is None:
        return ["the tolerance's metric gave no finite value"]
    misses = [] if bounds.min is None else list(held("value", value, "min", bounds.min))
    misses += [] if bounds.max is None else held("value", value, "max", bounds.max)
    return [f"the tolerance's metric {miss}" for miss in misses]


def held(figure: str, value: Figure, option: str, limit: float) -> Iterator[str]:
    """`option` is the limit's key in the zoo, which starts with `min` or `max`."""
    is_least = option.startswith("min")
    if (value := finite(value)) is None:
        yield f"has no finite {figure} to hold to {option}"
    elif not (value >= limit if is_least else value <= limit):
        yield f"has {figure} {value:.6g}, {'below' if is_least else 'above'} {option} {limit:g}"
