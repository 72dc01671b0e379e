"""A run's summary for a terminal or the end of a job log."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from rich.text import Text

from pipeline.core import wording
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.reports.views import attention, headlines
from pipeline.reports.views.terminal import STATUS_STYLES, line, show, table

MAX_ROWS = 60  # with more variants than this, they are counted by target and precision
MAX_CONCERNS = 20
MAX_NAMES = 6
MAX_ERROR_LINES = 12
MAX_LINE_LENGTH = 2000

_COLUMNS: dict[str, Callable[[VariantRow], str]] = {
    "model": lambda row: row.model,
    "target": lambda row: row.target,
    "precision": lambda row: row.precision,
    "status": lambda row: row.status,
    "cosine": lambda row: wording.number(row.cosine, ".5f"),
    "rel. error": lambda row: wording.number(row.relative_error, ".3g"),
    "signal error": lambda row: wording.number(row.signal_error, ".3g"),
    "top-1": lambda row: wording.number(row.top1_agreement, ".1%"),
    "quantized": lambda row: wording.number(row.quantized_share or None, ".0%"),
    "size": lambda row: wording.size(row.artifact_bytes),
    "latency": lambda row: wording.latency(row.latency_ms),
    "checked with": lambda row: "random inputs" if row.validation_data == "random" else wording.ABSENT,
}
TEXT_COLUMNS = ("model", "target", "precision", "status", "checked with")
BUILT_MEANS = "built: the engine's graph met the tolerance on a CPU; no matching GPU ran the engine."


def print_summary(report: RunReport, *, everything: bool = False) -> None:
    show(_summary(report, everything))


def variant_cells(rows: list[VariantRow]) -> tuple[list[str], list[tuple[str, ...]]]:
    """The header and rows of the table, without the columns that no variant fills."""
    ordered = sorted(rows, key=lambda row: row.variant)
    columns = {name: [cell(row) for row in ordered] for name, cell in _COLUMNS.items()}
    filled = {name: cells for name, cells in columns.items() if set(cells) != {wording.ABSENT}}
    return list(filled), list(zip(*filled.values(), strict=True))


def _summary(report: RunReport, everything: bool) -> Iterator[Text]:
    for block in _blocks(attention.alarms(report), everything):
        yield from (*block, line())
    if len(report.variants) > MAX_ROWS and not everything:
        yield from _counts_by_target(report)
        yield line("`convert-fleet report OUTPUT --all` lists every variant.", "dim")
    elif report.variants:
        yield from table(*variant_cells(report.variants), left=TEXT_COLUMNS)
    if report.status_counts["built"]:
        yield line(BUILT_MEANS, "dim")
    for concerns in (attention.warnings(report), attention.problems(report)):
        for block in _blocks(concerns, everything):
            yield from (line(), *block)
    yield line()
    yield line(headlines.headline(report), "bold green" if report.ok else "bold red")
    yield line(headlines.work_done(report))


def _blocks(concerns: list[attention.Concern], everything: bool) -> Iterator[list[Text]]:
    shown = concerns if everything else concerns[:MAX_CONCERNS]
    yield from (list(_concern(concern, everything)) for concern in shown)
    if hidden := len(concerns) - len(shown):
        yield [line(f"... and {hidden:,} more: see `convert-fleet report OUTPUT --all`.")]


def _counts_by_target(report: RunReport) -> list[Text]:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in report.variants:
        counts[row.target, row.precision][row.status] += 1
    statuses = [status for status, count in report.status_counts.items() if count]
    rows = [(*group, *(f"{counts[group][status]:,}" for status in statuses)) for group in sorted(counts)]
    return table(["target", "precision", *statuses], rows, left=TEXT_COLUMNS)


def _concern(concern: attention.Concern, everything: bool) -> Iterator[Text]:
    names = wording.some_of(concern.variants, None if everything else MAX_NAMES) or "this run"
    yield Text.assemble(line(concern.title, STATUS_STYLES[concern.kind]), line(f": {names}"))
    lines = concern.text.strip().split("\n")
    if not everything:
        lines = [wording.shorten(text, MAX_LINE_LENGTH) for text in lines]
        if (left_out := len(lines) - MAX_ERROR_LINES) > 1:
            # The cause is usually at the start of a long error, and the remedy at its end.
            half = MAX_ERROR_LINES // 2
            lines = [*lines[:half], f"... {left_out:,} more lines ...", *lines[-half:]]
    yield from (line(f"  {text.expandtabs(4)}") for text in lines)
    if concern.log:
        yield line(f"  log: {concern.log}", "dim")
