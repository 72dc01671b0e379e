"""Judging golden cases. A tolerance is a mean over a validation set, which a sound case may miss."""

import math
from collections.abc import Collection, Iterator, Sequence

from pipeline.core.batches import Arrays
from pipeline.core.tolerance import Limits
from pipeline.runtime.golden_cases import GoldenCase
from pipeline.runtime.judging.comparison import Comparison
from pipeline.runtime.judging.figures import (
    MIN_COSINE_VALUES,
    Figure,
    Figures,
    Metrics,
    finite,
    output_called,
)
from pipeline.runtime.judging.verdict import least_matched_share, most_kl_of_one_call

FEWEST_SAMPLES = 8  # that show how an output varies
MOST_UNMATCHED = 0.25  # a case that lost more of its detections would let a broken engine pass
_MOST_KL = 0.2  # that another machine may add: a limit on the mean of 4 bits would let a broken one pass
_LABELS_SIGNAL_LIMIT = 0.9  # labels are counted case by case; this only catches a constant


def figures_on(
    cases: Sequence[GoldenCase], answers: Sequence[Arrays], logits: Collection[str] = ()
) -> dict[str, Figures]:
    """The figures of each output over the cases, as validation computes them."""
    comparison = Comparison(logits)
    for case, answer in zip(cases, answers, strict=True):
        comparison.add(answer, case.expected)
    return comparison.result()


def signal_misses(cases: Sequence[GoldenCase], answers: Sequence[Arrays], limits: Limits) -> Iterator[str]:
    """An offset or a large neighbour hides an error from a norm. It takes all the cases to see it."""
    if limits.by_kl_alone:  # which no offset deceives
        return
    together = figures_on(cases, answers)
    for name, recorded in (cases[0].signal_errors or {}).items():
        figures, most = together[name], _limit(limits.max_signal_error or 0, recorded)
        if figures.unequal_values is not None:
            most = max(most, _LABELS_SIGNAL_LIMIT)
        if not figures.problem and (error := _share(figures.signal_error, 1)) > most:
            yield f"{output_called(name)} has signal error {error:.3g}, above {most:.3g}"


def replay(case: GoldenCase, answer: Arrays, metrics: Metrics, limits: Limits) -> list[str]:
    """What the answer to one case missed, in words. `metrics` are those of the release's manifest."""
    recorded = case.measured or metrics.shapes.get(case.name, {})
    logits = [name for name, output in recorded.items() if output.logits]
    # The figures on record only bound those that are measured in the same way.
    by_order = all(each.detections is None for each in (*recorded.values(), *metrics.outputs.values()))
    comparison = Comparison(logits, usual=metrics.outputs, by_order=by_order)
    comparison.add(answer, case.expected)
    figures = comparison.result()
    if not any(each.values or each.problem or each.detections is not None for each in figures.values()):
        return ["has no output to compare"]
    missed = []
    for name, now in figures.items():
        misses = [now.problem] if now.problem else []
        before, usual = recorded.get(name, Figures()), metrics.outputs.get(name, Figures())
        misses += _matches(now, before, limits)
        if now.values:
            misses += [*_distances(now, before, usual, limits), *_next_token(now, before, limits)]
            misses += () if limits.by_kl_alone else _decisions(now, before, limits)
        missed += [f"{output_called(name)} {miss}" for miss in misses]
    return missed


def proves_nothing(case: GoldenCase, metrics: Metrics, limits: Limits) -> bool:
    """Nothing is detected, no output varies, or an older release's error would let a broken engine pass."""
    if case.measured and all(each.detections == 0 for each in case.measured.values()):
        return True
    if case.signal_errors is not None:
        return not case.signal_errors
    return any(
        (each.rms_error or 0) > 2 * limits.max_relative_error * _size(each, metrics.outputs.get(name, each))
        for name, each in case.measured.items()
    )


def _is_lone_score(figures: Figures) -> bool:
    """It may happen to lie near zero, and to have come out almost exact."""
    return (figures.values or 0) < MIN_COSINE_VALUES


def _size(figures: Figures, usual: Figures) -> float:
    return max(figures.rms_reference or 0, (usual.rms_reference or 0) if _is_lone_score(figures) else 0)


def _distances(now: Figures, recorded: Figures, usual: Figures, limits: Limits) -> Iterator[str]:
    size, known_error = _size(now, usual), recorded.rms_error or 0.0
    if _is_lone_score(now):
        known_error = max(known_error, usual.rms_error or 0.0)
    elif (cosine := finite(now.cosine)) is not None:
        # The root of 1 - cosine grows in step with the error, so it has the same margin.
        distances = (math.sqrt(1 - each) for each in (limits.min_cosine, recorded.cosine or 1.0))
        if cosine < (least := 1 - _limit(*distances) ** 2):
            yield f"has cosine {cosine:.6g}, below {least:.6g}"
    most = _limit(limits.max_relative_error * size, known_error)
    if (error := finite(now.rms_error)) is None or error > most:
        yield f"has relative error {_share(error, size):.3g}, above {_share(most, size):.3g}"


def _next_token(now: Figures, recorded: Figures, limits: Limits) -> Iterator[str]:
    if now.logits and limits.max_kl is not None:
        tolerated = max(limits.max_kl, min(most_kl_of_one_call(limits) or 0, _MOST_KL))
        if (kl := _share(now.kl, 1)) > (most := _limit(tolerated, finite(recorded.kl) or 0)):
            yield f"has mean KL divergence {kl:.3g}, above {most:.3g}"


def _decisions(now: Figures, recorded: Figures, limits: Limits) -> Iterator[str]:
    """Logits can be close and still pick another class, and labels are right or wrong."""
    if now.unequal_values is not None:
        total, counted = now.values or 0, "values"
        wrong, known = now.unequal_values, recorded.unequal_values or 0
    elif now.decisive_samples and recorded.decisive_samples:
        total, counted = now.decisive_samples, "decisive top classes"
        wrong, known = (round(total * (1 - (each.decisive_agreement or 0))) for each in (now, recorded))
    else:
        return
    if wrong > known + math.ceil(total * (1 - limits.min_decisive_agreement)):
        yield f"differs in {wrong} of {total} {counted}"


def _matches(now: Figures, recorded: Figures, limits: Limits) -> Iterator[str]:
    known = 0 if recorded.matched_share is None else min(1 - recorded.matched_share, MOST_UNMATCHED)
    least = 1 - _limit(1 - least_matched_share(limits, of_one_batch=True), known)
    if now.matched_share is not None and now.matched_share < least:
        yield f"has matched share {now.matched_share:.3g}, below {least:.3g}"


def _limit(tolerated: float, recorded: float) -> float:
    """The tolerance, or twice what the case gave when released, if that adds no more than a tolerance."""
    return max(tolerated, min(2 * recorded, recorded + tolerated))


def _share(figure: Figure, size: float) -> float:
    error = finite(figure)
    return math.inf if error is None or (error and not size) else error and error / size
