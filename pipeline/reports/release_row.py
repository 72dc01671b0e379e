"""What a release's manifest records, as a row of a report. Of several graphs, a row shows the worst."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from pipeline.conversion.release.withdrawals import checkpoint_of
from pipeline.core.backends import TRAITS
from pipeline.core.layout import release_path
from pipeline.core.scores import TaskScore
from pipeline.core.tasks import Generating
from pipeline.reports.rows import VariantRow
from pipeline.runtime.judging.figures import Metrics, finite
from pipeline.runtime.judging.verdict import headline
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.runners.protocol import LOGITS
from pipeline.store.artifact import digest_of

T = TypeVar("T")


def release_row(release: str, manifest: Manifest) -> VariantRow:
    row = VariantRow(**manifest.variant._asdict(), status=manifest.status, backend=manifest.backend)
    show_recorded(row, manifest)
    show_release(row, release, manifest)
    return row


def show_release(row: VariantRow, release: str, manifest: Manifest) -> None:
    deployed = tuple(release_path(graph, TRAITS[manifest.backend].artifact) for graph in manifest.graphs)
    row.status, row.release = manifest.status, f"{manifest.variant.folder}/{release}"
    row.checkpoint = checkpoint_name(checkpoint_of(manifest.source.files), manifest.source.commit)
    row.artifact_bytes = sum(file.size for path, file in manifest.files.items() if path.startswith(deployed))


def checkpoint_name(files: Mapping[str, str], commit: str | None = None) -> str:
    """One file has the digest that `sha256sum` prints."""
    if commit:
        return f"commit {commit[:12]}"
    if len(files) == 1:
        ((name, sha256),) = files.items()
        return f"{name} {sha256[:12]}"
    return f"{len(files)} files {digest_of(files)[:12]}" if files else "unknown"


def show_recorded(row: VariantRow, manifest: Manifest) -> None:
    graphs = manifest.graphs.values()
    row.validation_data, row.validated_on = manifest.validation_data, manifest.validated_on
    row.latency_ms = over(sum, (graph.latency_ms for graph in graphs))
    row.quantized_share = over(min, (graph.quantized_share for graph in graphs))
    row.calibration_samples = over(min, (graph.calibration_samples for graph in graphs))
    if isinstance(manifest.task, Generating):
        show_generation(row, manifest.task_metrics, manifest.tokens_per_second)
    else:
        show_errors(row, [*(graph.metrics for graph in graphs), manifest.task_metrics])
    if manifest.quality:
        show_score(row, manifest.quality)


def show_score(row: VariantRow, score: TaskScore) -> None:
    row.task_metric, row.task_higher_is_better = score.metric, score.higher_is_better
    row.task_score, row.reference_score = score.score, score.reference_score
    row.task_drop, row.task_drop_low, row.task_drop_high = score.drop, score.drop_low, score.drop_high
    row.task_samples, row.task_samples_available = score.samples, score.samples_available
    row.task_conclusive = score.is_conclusive


def show_generation(row: VariantRow, metrics: Metrics | None, tokens_per_second: float | None) -> None:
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


def show_errors(row: VariantRow, metrics: Iterable[Metrics | None]) -> None:
    if known := [each for each in metrics if each]:
        worst = headline(*known)
        row.cosine, row.top1_agreement = worst.cosine, worst.top1_agreement
        row.relative_error, row.signal_error = worst.relative_error, worst.signal_error
        row.matched_share = worst.matched_share


def over(combine: Callable[[list[T]], T], figures: Iterable[T | None]) -> T | None:
    """None unless every graph has the figure."""
    each = list(figures)
    known = [figure for figure in each if figure is not None]
    return combine(known) if known and len(known) == len(each) else None
