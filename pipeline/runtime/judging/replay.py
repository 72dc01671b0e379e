"""Judging golden cases. A tolerance is a mean over a validation set, which a sound case may miss."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from pipeline.core.batches import Arrays
from pipeline.runtime.golden_cases import GoldenCase
from pipeline.runtime.judging.metrics import Comparison
from pipeline.runtime.judging.verdict import MIN_COSINE_VALUES, Figures
from pipeline.zoo.schema import Tolerance

FEWEST_SAMPLES = 8  # that show how an output varies
_LABELS_SIGNAL_LIMIT = 0.9  # labels are counted case by case; this only catches a constant


def figures_on(
    cases: Sequence[GoldenCase], answers: Sequence[Arrays], logits: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """The figures of each output over the cases, as validation computes them."""
    comparison = Comparison(logits)
    for case, answer in zip(cases, answers, strict=True):
        comparison.add(answer, case.expected)
    return comparison.result()


def signal_misses(
    cases: Sequence[GoldenCase], answers: Sequence[Arrays], tolerance: Tolerance
) -> Iterator[str]:
    """An offset or a large neighbour hides an error from a norm. It takes all the cases to see it."""
    together = figures_on(cases, answers)
    for name, recorded in (cases[0].signal_errors or {}).items():
        figures, most = together[name], _limit(tolerance.max_signal_error or 0, recorded)
        if "unequal_values" in figures:
            most = max(most, _LABELS_SIGNAL_LIMIT)
        if "problem" not in figures and (error := _share(figures["signal_error"], 1)) > most:
            yield f"output {name} has signal error {error:.3g}, above {most:.3g}"


def replay(case: GoldenCase, answer: Arrays, metrics: Mapping[str, Any], tolerance: Tolerance) -> list[str]:
    """What the answer to one case missed, in words. `metrics` are those of the release's manifest."""
    recorded = case.measured or metrics.get("shapes", {}).get(case.name, {})
    usual = metrics.get("outputs", {})
    figures = figures_on(
        [case], [answer], [name for name, output in recorded.items() if output.get("logits")]
    )
    if not any(output.get("values") or "problem" in output for output in figures.values()):
        return ["has no output to compare"]
    missed = []
    for name, now in figures.items():
        if "problem" in now:
            missed.append(f"output {name} {now['problem']}")
        elif now["values"]:
            before = recorded.get(name, {})
            misses = (
                *_distances(now, before, usual.get(name, {}), tolerance),
                *_decisions(now, before, tolerance),
            )
            missed += [f"output {name} {miss}" for miss in misses]
    return missed


def _distances(now: Figures, recorded: Figures, usual: Figures, tolerance: Tolerance) -> Iterator[str]:
    size, known_error = now["rms_reference"] or 0.0, recorded.get("rms_error") or 0.0
    if now["values"] < MIN_COSINE_VALUES:
        # A lone score may happen to lie near zero, and to have come out almost exact.
        size = max(size, usual.get("rms_reference") or 0.0)
        known_error = max(known_error, usual.get("rms_error") or 0.0)
    elif now["cosine"] is not None:
        # The root of 1 - cosine grows in step with the error, so it has the same margin.
        distances = (
            math.sqrt(1 - cosine) for cosine in (tolerance.min_cosine, recorded.get("cosine") or 1.0)
        )
        if now["cosine"] < (least := 1 - _limit(*distances) ** 2):
            yield f"has cosine {now['cosine']:.6g}, below {least:.6g}"
    most = _limit(tolerance.max_relative_error * size, known_error)
    if now["rms_error"] is None or now["rms_error"] > most:
        yield f"has relative error {_share(now['rms_error'], size):.3g}, above {_share(most, size):.3g}"


def _decisions(now: Figures, recorded: Figures, tolerance: Tolerance) -> Iterator[str]:
    """Logits can be close and still pick another class, and labels are right or wrong."""
    if "unequal_values" in now:
        total, wrong, known = now["values"], now["unequal_values"], recorded.get("unequal_values", 0)
    elif (total := now.get("decisive_samples")) and recorded.get("decisive_samples"):
        wrong, known = (round(total * (1 - each["decisive_agreement"])) for each in (now, recorded))
    else:
        return
    if wrong > known + math.ceil(total * (1 - tolerance.min_decisive_agreement)):
        counted = "values" if "unequal_values" in now else "decisive top classes"
        yield f"differs in {wrong} of {total} {counted}"


def _limit(tolerated: float, recorded: float) -> float:
    """The tolerance, or twice what the case gave when released, if that adds no more than a tolerance."""
    return max(tolerated, min(2 * recorded, recorded + tolerated))


def _share(error: float | None, size: float) -> float:
    return math.inf if error is None or (error and not size) else error and error / size
