"""The gate: metrics against a tolerance. Whatever was not measured has not passed."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pipeline.zoo.schema import Metric, Tolerance

# With fewer values than this, a cosine or a relative error says more about the sample than about the model.
MIN_COSINE_VALUES = 16
# A row of these is no row of class scores, so its largest value means nothing.
_NOT_CLASSES = re.compile("embed|feature|hidden|pool|box", re.IGNORECASE)

Figures = Mapping[str, Any]  # of one output


def judge(metrics: Mapping[str, Any], tolerance: Tolerance) -> list[str]:
    """What was missed, in words. Empty is a pass."""
    unmeasured = [] if metrics.get("shapes") else ["nothing was compared at the min, opt and max shapes"]
    return judge_measured(metrics, tolerance) + unmeasured


def judge_measured(metrics: Mapping[str, Any], tolerance: Tolerance) -> list[str]:
    """The verdict on the samples, and on those corner cases that the metrics have."""
    outputs = metrics.get("outputs") or {}
    missed = judge_outputs(outputs, tolerance)
    missed += _judge_metric(metrics.get("metric"), tolerance.metric) if tolerance.metric else []
    for case, case_outputs in (metrics.get("shapes") or {}).items():
        for name in {**outputs, **case_outputs}:
            figures = case_outputs.get(name, {"problem": "is missing"})
            misses = _judge_case(figures, outputs.get(name, {}), tolerance)
            missed += [f"at the {case} shape, output {name} {miss}" for miss in misses]
    return missed


def judge_outputs(outputs: Mapping[str, Figures], tolerance: Tolerance) -> list[str]:
    if not outputs:
        return ["no sample was compared with the reference"]
    missed = [
        f"output {name} {miss}"
        for name, figures in outputs.items()
        for miss in _judge_set(figures, tolerance)
    ]
    if tolerance.min_top1_agreement is not None and not any("problem" in o for o in outputs.values()):
        missed += _judge_top1(outputs, tolerance.min_top1_agreement)
    return missed


def headline(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """The worst output's figures on the validation set. None where some output has no such figure."""
    outputs = metrics.get("outputs") or {}
    logits = [figures for figures in outputs.values() if figures.get("logits")]
    rows = [
        each for name, each in outputs.items() if "top1_agreement" in each and not _NOT_CLASSES.search(name)
    ]

    def worst(pick: Callable[..., float], figure: str, among: Iterable[Figures]) -> float | None:
        values = [figures.get(figure) for figures in among]
        return None if None in values else pick(values, default=None)

    return {
        "cosine": worst(min, "cosine", outputs.values()),
        "relative_error": worst(max, "relative_error", outputs.values()),
        "signal_error": worst(max, "signal_error", outputs.values()),
        "top1_agreement": worst(min, "top1_agreement", logits or rows),
    }


def _judge_set(figures: Figures, tolerance: Tolerance) -> Iterator[str]:
    if "problem" in figures:
        yield figures["problem"]
        return
    if not figures.get("values"):
        yield "is empty for every sample, so nothing was compared"
        return
    yield from _judge_distance(figures, tolerance)
    yield from _judge_signal(figures, tolerance.max_signal_error)
    limit = tolerance.min_decisive_agreement
    if "unequal_values" in figures:
        # Labels and indices are right or wrong: class 900 is no closer to 901 than to 3.
        equal = 1 - figures["unequal_values"] / figures["values"]
        yield from _at_least("share of equal values", equal, "min_decisive_agreement", limit)
    elif figures.get("logits") and figures.get("decisive_samples"):
        yield from _at_least(
            "decisive agreement", figures["decisive_agreement"], "min_decisive_agreement", limit
        )
    elif figures.get("logits"):
        for miss in _at_least(
            "top-1 agreement", figures.get("top1_agreement"), "min_decisive_agreement", limit
        ):
            yield f"{miss} (the reference is decisive on no sample, so all of them count)"


def _judge_case(figures: Figures, validation: Figures, tolerance: Tolerance) -> Iterator[str]:
    """One batch is too few samples for a rate of agreement, so it is held to the distances."""
    if "problem" in figures:
        yield figures["problem"]
        return
    values = figures["values"]
    tolerance = _for_few_samples(tolerance, validation, figures["samples"])
    if values >= MIN_COSINE_VALUES:
        yield from _judge_distance(figures, tolerance)
    elif values:
        # A lone score may happen to lie near zero: its error is taken relative to the output's usual size.
        size = max(figures["rms_reference"] or 0, validation.get("rms_reference") or 0)
        error = figures["rms_error"] and (figures["rms_error"] / size if size else None)
        yield from _at_most("relative error", error, "max_relative_error", tolerance.max_relative_error)
    if values and "unequal_values" not in figures:
        yield from _judge_signal(figures, tolerance.max_signal_error)
    if figures.get("unequal_values", 0) > math.ceil(values * (1 - tolerance.min_decisive_agreement)):
        yield f"differs from the reference in {figures['unequal_values']} of {values} values"


def _for_few_samples(tolerance: Tolerance, validation: Figures, samples: int) -> Tolerance:
    """The limits are on a mean, which single samples scatter around whatever their shape.

    So a case may reach three standard errors past the validation set's mean, and at most twice the error
    that the tolerance allows.
    """
    cosine, error = validation.get("cosine"), validation.get("relative_error")
    if cosine is None or error is None or not samples:
        return tolerance
    scatter = 1 + 3 * (validation.get("error_spread") or 0) / math.sqrt(samples)
    gap, limit, signal = 1 - tolerance.min_cosine, tolerance.max_relative_error, tolerance.max_signal_error
    widened = {
        "min_cosine": min(tolerance.min_cosine, 1 - min((1 - cosine) * scatter, 4 * gap)),
        "max_relative_error": max(limit, min(error * math.sqrt(scatter), 2 * limit)),
        "max_signal_error": signal and signal * (1 + 1 / math.sqrt(samples)),
    }
    return tolerance.model_copy(update=widened)


def _judge_distance(figures: Figures, tolerance: Tolerance) -> Iterator[str]:
    yield from _at_least("cosine", figures.get("cosine"), "min_cosine", tolerance.min_cosine)
    error = figures.get("relative_error")
    yield from _at_most("relative error", error, "max_relative_error", tolerance.max_relative_error)


def _judge_signal(figures: Figures, limit: float | None) -> Iterator[str]:
    if limit is None:
        return
    part = figures.get("worst_part")
    where = f" at index {part['index']} of axis {part['axis']}" if part else ""
    for miss in _at_most("signal error", figures.get("signal_error"), "max_signal_error", limit):
        yield f"{miss} (the error{where}, over how much the output varies there between samples)"


def _judge_top1(outputs: Mapping[str, Figures], limit: float) -> Iterator[str]:
    """On the logits; where none are named, on each output that has a row of scores for each sample."""
    names = [name for name, figures in outputs.items() if figures.get("logits")]
    names = names or [name for name, figures in outputs.items() if "top1_agreement" in figures]
    if not names:
        yield "min_top1_agreement cannot be measured: no output holds class scores. List one under `logits:`"
    for name in names:
        for miss in _at_least(
            "top-1 agreement", outputs[name].get("top1_agreement"), "min_top1_agreement", limit
        ):
            yield f"output {name} {miss}"


def _judge_metric(value: float | None, metric: Metric) -> list[str]:
    if value is None:
        return ["the tolerance's metric gave no finite value"]
    misses = [] if metric.min is None else list(_at_least("value", value, "min", metric.min))
    misses += [] if metric.max is None else _at_most("value", value, "max", metric.max)
    return [f"the tolerance's metric {miss}" for miss in misses]


def _at_least(figure: str, value: float | None, option: str, limit: float) -> Iterator[str]:
    if value is None:
        yield f"has no finite {figure} to hold to {option}"
    elif not value >= limit:
        yield f"has {figure} {value:.6g}, below {option} {limit:g}"


def _at_most(figure: str, value: float | None, option: str, limit: float) -> Iterator[str]:
    if value is None:
        yield f"has no finite {figure} to hold to {option}"
    elif not value <= limit:
        yield f"has {figure} {value:.6g}, above {option} {limit:g}"
