"""What the recipe returned for a variant, as rows of the report. Of several graphs, a row shows the worst."""

from dataclasses import astuple

from pipeline.conversion.attempt import Attempt, Made, Order
from pipeline.conversion.precision.lower_stage import Lower
from pipeline.conversion.quality.steps import too_few_to_tell
from pipeline.conversion.release.golden.steps import UNPROVABLE
from pipeline.conversion.release.steps import Settled
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.fleet.discretion import hiding_args
from pipeline.reports.release_row import (
    over,
    show_errors,
    show_generation,
    show_recorded,
    show_release,
    show_score,
)
from pipeline.reports.rows import LayerRow, VariantRow

_STILL_DEPLOYED = "The current release no longer passes, and is still deployed."
_SCORED_BY_EMULATION = (
    "It was validated on its GPU earlier. No such GPU was there to score it, so its score is that of "
    "its graph, emulated on a CPU."
)


def variant_row(
    order: Order, attempt: Attempt, settled: Settled, inputs: dict[str, str], run_id: str
) -> VariantRow:
    variant, stop, manifest, hidden = order.variant, settled.stop, settled.manifest, hiding_args(order.model)
    row = VariantRow(**variant._asdict(), status="failed", backend=order.target.backend, inputs=inputs)
    warnings = [text for made in attempt.graphs.values() for text in _warnings(made)]
    warnings += _ignored_settings(attempt) + _quality_warnings(order, attempt)
    row.warnings = list(dict.fromkeys(map(hidden, [*warnings, *settled.warnings])))
    if manifest and not settled.is_measured_now:
        show_recorded(row, manifest)
    else:
        _show_measured(row, attempt)
    _show_quality(row, order, attempt, settled)
    if manifest and settled.release:
        show_release(row, settled.release, manifest)
    if order.numerics.is_exact and row.latency_ms is not None:
        row.speedup = 1.0
    elif attempt.timed:
        row.speedup = attempt.timed.speedup
    if stop:
        row.status, row.failed_stage, row.log = stop.status, stop.stage, stop.log
        row.error = hidden(stop.message) + (f"\nLog: runs/{run_id}/{stop.log}" if stop.log else "")
    row.limits = _limits(order, row)
    if settled.deployed_error:
        row.deployed_error = hidden(settled.deployed_error)
        row.error = " ".join(filter(None, (_STILL_DEPLOYED, row.error)))
        if row.ok:
            row.status, row.failed_stage, row.release = "rejected", "publish", None
    return row


def layer_rows(order: Order, attempt: Attempt) -> list[LayerRow]:
    return [
        LayerRow(**order.variant._asdict(), graph=None if name == ONLY_GRAPH else name, **vars(layer))
        for name, made in attempt.graphs.items()
        if made.lowered and made.lowered.info
        for layer in made.lowered.info.layers
    ]


def _limits(order: Order, row: VariantRow) -> dict[str, float]:
    """Of the figures that the row has."""
    limits, quality = order.limits(generates=row.tokens_compared is not None), order.model.quality
    by_column = {
        "cosine": limits.min_cosine,
        "relative_error": limits.max_relative_error,
        "signal_error": limits.max_signal_error,
        "top1_agreement": limits.min_top1_agreement,
        "matched_share": limits.min_matched_share,
        "kl": limits.max_kl,
        # It binds only the search, so a variant that passed may be below it.
        "quantized_share": limits.min_quantized_share if row.failed_stage == Lower.name else None,
        "task_drop": quality.max_drop,
        "task_score": quality.bound,
        "reference_score": quality.bound if quality.needs_labels else None,
    }
    return {
        column: limit
        for column, limit in by_column.items()
        if limit is not None and getattr(row, column) is not None
    }


def _warnings(made: Made) -> list[str]:
    results = (made.prepared.exported, made.prepared.samples, made.lowered, made.configured)
    warnings = [text for result in results if result and result.info for text in result.info.warnings]
    is_unprovable = made.golden and made.golden.info and not made.golden.info.can_prove
    return [*warnings, *made.warnings, *([UNPROVABLE] if is_unprovable else [])]


def _ignored_settings(attempt: Attempt) -> list[str]:
    recorded = attempt.prepared and attempt.prepared.recorded
    if not (recorded and (ignored := recorded.task.decoding.ignored)):
        return []
    return [f"Its generation settings have {', '.join(ignored)}, which `generate` does not carry out."]


def _show_measured(row: VariantRow, attempt: Attempt) -> None:
    graphs = attempt.graphs.values()
    lowered = [made.lowered.info if made.lowered else None for made in graphs]
    measured = [made.measured for made in graphs]
    row.validation_data, row.validated_on = attempt.validation_data, attempt.validated_on
    row.latency_ms = over(sum, (each.latency_ms if each else None for each in measured))
    row.quantized_share = over(min, (each.quantized_share if each else None for each in lowered))
    row.calibration_samples = over(min, (each.calibration_samples if each else None for each in lowered))
    if attempt.prepared and attempt.prepared.recorded:
        streamed = attempt.streamed.info if attempt.streamed else None
        show_generation(
            row, streamed.metrics if streamed else None, streamed.tokens_per_second if streamed else None
        )
        row.continuations = (
            [text for each in streamed.continuations for text in astuple(each)] if streamed else []
        )
        return
    together = attempt.task and attempt.task.info
    show_errors(row, [each.metrics for each in (*measured, together) if each])


def _show_quality(row: VariantRow, order: Order, attempt: Attempt, settled: Settled) -> None:
    """A checkpoint that was refused before it was converted still shows its own score."""
    quality, score = order.model.quality, attempt.score
    recorded = settled.manifest.quality if settled.manifest and not settled.is_measured_now else None
    # The release ran on its GPU, and tonight's graph was only emulated.
    if score and recorded and recorded.basis == score.basis:
        score = recorded
    if score:
        show_score(row, score)
    elif attempt.prepared and attempt.prepared.examined and not settled.manifest:
        exam = attempt.prepared.examined[0].exam
        assert exam
        row.task_metric, row.task_higher_is_better = quality.metric_name, quality.higher_is_better
        row.reference_score = exam.original.info.score if exam.original.info else None
        if found := exam.labelled.info:
            row.task_samples, row.task_samples_available = found.samples, found.available


def _quality_warnings(order: Order, attempt: Attempt) -> list[str]:
    graphs = attempt.prepared.examined if attempt.prepared else []
    found = (graph.exam.labelled.info for graph in graphs if graph.exam)
    warnings = [text for each in found if each for text in each.warnings]
    if (score := attempt.score) and not score.is_conclusive and order.model.quality.max_drop is not None:
        warnings.append(too_few_to_tell(score))
    if score and attempt.validated_on and not score.scored_on:
        warnings.append(_SCORED_BY_EMULATION)
    return warnings
