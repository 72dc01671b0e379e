"""Judging one golden case. A tolerance is a mean over a validation set, which a sound case may miss."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.tensors.batches import Batch
from pipeline.tensors.golden_cases import GoldenCase
from pipeline.validation.measure import Run
from pipeline.validation.metrics import Comparison
from pipeline.validation.verdict import MIN_COSINE_VALUES, Figures
from pipeline.zoo.schema import Tolerance


def figures_on(case: GoldenCase, run: Run) -> dict[str, dict[str, Any]]:
    """The figures of each output, as validation computes them."""
    comparison = Comparison()
    comparison.add(run(case.inputs), Batch(case.name, case.outputs, case.batch_size, case.batch_size))
    return comparison.result()


def judge_case(
    case: GoldenCase, figures: Mapping[str, Figures], metrics: Mapping[str, Any], tolerance: Tolerance
) -> list[str]:
    """What was missed, in words. `metrics` are those of the release's manifest."""
    if not any(output.get("values") or "problem" in output for output in figures.values()):
        return ["has no output to compare"]
    recorded = case.measured or metrics.get("shapes", {}).get(case.name, {})
    usual = metrics.get("outputs", {})
    return [
        f"output {name} {miss}"
        for name, output in figures.items()
        for miss in _misses(output, recorded.get(name, {}), usual.get(name, {}), tolerance)
    ]


def _misses(now: Figures, recorded: Figures, usual: Figures, tolerance: Tolerance) -> Iterator[str]:
    if "problem" in now:
        yield now["problem"]
        return
    if not now["values"]:
        return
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
    allowed = recorded.get("unequal_values", 0) + math.ceil(
        now["values"] * (1 - tolerance.min_decisive_agreement)
    )
    if now.get("unequal_values", 0) > allowed:
        yield f"differs in {now['unequal_values']} of {now['values']} values"


def _limit(tolerated: float, recorded: float) -> float:
    """The tolerance, or twice what the case gave when released, if that adds no more than a tolerance."""
    return max(tolerated, min(2 * recorded, recorded + tolerated))


def _share(error: float | None, size: float) -> float:
    return math.inf if error is None or (error and not size) else error and error / size
