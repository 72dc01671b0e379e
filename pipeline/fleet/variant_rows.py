"""What the recipe returned for a variant, as rows of the report. Of several graphs, a row shows the worst."""

from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import TypeVar

from pipeline.convert.attempt import Attempt, Made, Order
from pipeline.convert.release.golden.steps import UNPROVABLE
from pipeline.convert.release.steps import Settled
from pipeline.core.layout import release_path
from pipeline.core.tasks import ONLY_GRAPH, Generating
from pipeline.fleet.discretion import hiding_args
from pipeline.reports.rows import LayerRow, VariantRow
from pipeline.runtime.judging.figures import Metrics, finite
from pipeline.runtime.judging.verdict import headline
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.runners.protocol import LOGITS

T = TypeVar("T")
_STILL_DEPLOYED = "The current release no longer passes, and is still deployed."


def variant_row(
    order: Order, attempt: Attempt, settled: Settled, inputs: dict[str, str], run_id: str
) -> VariantRow:
    variant, stop, manifest, hidden = order.variant, settled.stop, settled.manifest, hiding_args(order.model)
    row = VariantRow(**variant._asdict(), status="failed", backend=order.target.backend, inputs=inputs)
    warnings = [text for made in attempt.graphs.values() for text in _warnings(made)]
    warnings += _ignored_settings(attempt)
    row.warnings = list(dict.fromkeys(map(hidden, [*warnings, *settled.warnings])))
    if manifest and not settled.is_measured_now:
        _show_recorded(row, manifest)
    else:
        _show_measured(row, attempt)
    if manifest:
        deployed = tuple(release_path(graph, order.traits.artifact) for graph in manifest.graphs)
        row.status, row.release = manifest.status, f"{variant.folder}/{settled.release}"
        row.artifact_bytes = sum(
            file.size for path, file in manifest.files.items() if path.startswith(deployed)
        )
    if order.numerics.is_exact and row.latency_ms is not None:
        row.speedup = 1.0
    elif attempt.timed:
        row.speedup = attempt.timed.speedup
    row.limits = _limits(order, row)
    if stop:
        row.status, row.failed_stage, row.log = stop.status, stop.stage, stop.log
        row.error = hidden(stop.message) + (f"\nLog: runs/{run_id}/{stop.log}" if stop.log else "")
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
    limits = order.limits(generates=row.tokens_compared is not None)
    by_column = {
        "cosine": limits.min_cosine,
        "relative_error": limits.max_relative_error,
        "signal_error": limits.max_signal_error,
        "top1_agreement": limits.min_top1_agreement,
        "matched_share": limits.min_matched_share,
        "kl": limits.max_kl,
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
    row.latency_ms = _over(sum, (each.latency_ms if each else None for each in measured))
    row.quantized_share = _over(min, (each.quantized_share if each else None for each in lowered))
    row.calibration_samples = _over(min, (each.calibration_samples if each else None for each in lowered))
    if attempt.prepared and attempt.prepared.recorded:
        streamed = attempt.streamed.info if attempt.streamed else None
        _show_generation(
            row, streamed.metrics if streamed else None, streamed.tokens_per_second if streamed else None
        )
        row.continuations = (
            [text for each in streamed.continuations for text in astuple(each)] if streamed else []
        )
        return
    together = attempt.task and attempt.task.info
    _show_errors(row, [each.metrics for each in (*measured, together) if each])


def _show_recorded(row: VariantRow, manifest: Manifest) -> None:
    graphs = manifest.graphs.values()
    row.validation_data, row.validated_on = manifest.validation_data, manifest.validated_on
    row.latency_ms = _over(sum, (graph.latency_ms for graph in graphs))
    row.quantized_share = _over(min, (graph.quantized_share for graph in graphs))
    row.calibration_samples = _over(min, (graph.calibration_samples for graph in graphs))
    if isinstance(manifest.task, Generating):
        _show_generation(row, manifest.task_metrics, manifest.tokens_per_second)
    else:
        _show_errors(row, [*(graph.metrics for graph in graphs), manifest.task_metrics])


def _show_generation(row: VariantRow, metrics: Metrics | None, tokens_per_second: float | None) -> None:
    """What counts is the next token, so the figures of single calls are left out."""
    row.tokens_per_second = tokens_per_second
    row.latency_ms = tokens_per_second and 1000 / tokens_per_second
    if metrics:
        figures = metrics.outputs[LOGITS]
        row.kl, row.top1_agreement, row.tokens_compared = (
            finite(figures.kl),
            figures.top1_agreement,
            figures.samples,
        )
        row.perplexity, row.reference_perplexity = figures.perplexity, figures.reference_perplexity


def _show_errors(row: VariantRow, metrics: Iterable[Metrics | None]) -> None:
    if known := [each for each in metrics if each]:
        worst = headline(*known)
        row.cosine, row.top1_agreement = worst.cosine, worst.top1_agreement
        row.relative_error, row.signal_error = worst.relative_error, worst.signal_error
        row.matched_share = worst.matched_share


def _over(combine: Callable[[list[T]], T], figures: Iterable[T | None]) -> T | None:
    """None unless every graph has the figure."""
    each = list(figures)
    known = [figure for figure in each if figure is not None]
    return combine(known) if known and len(known) == len(each) else None
