"""A run's summary for a terminal or the end of a job log."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from rich.text import Text

from pipeline.core import wording
from pipeline.reports.rows import STATUSES, RunReport, VariantRow
from pipeline.reports.run_files import run_folder
from pipeline.reports.views import attention, headlines
from pipeline.reports.views.terminal import STYLES, line, show, table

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
    "KL": lambda row: wording.number(row.kl, ".2g"),
    "top-1": lambda row: wording.number(row.top1_agreement, ".1%"),
    "perplexity (PyTorch's)": headlines.perplexities,
    "tokens": lambda row: wording.number(row.tokens_compared, ","),
    "matched": lambda row: wording.number(row.matched_share, ".1%"),
    "quantized": lambda row: wording.number(row.quantized_share or None, ".0%"),
    "size": lambda row: wording.size(row.artifact_bytes),
    "latency": lambda row: wording.latency(row.latency_ms),
    "tokens/s": lambda row: wording.number(row.tokens_per_second, ",.1f"),
    "speedup": headlines.speedup,
    "checked with": lambda row: "random inputs" if row.validation_data == "random" else wording.ABSENT,
}
_SCORE_COLUMNS: dict[str, Callable[[VariantRow], str]] = {
    **{name: _COLUMNS[name] for name in ("model", "target", "precision")},
    "metric": lambda row: row.task_metric or wording.ABSENT,
    "score": lambda row: headlines.score(row.task_score),
    "reference": lambda row: headlines.score(row.reference_score),
    "drop (95% interval)": headlines.drop,
    "samples": headlines.samples_scored,
}
TEXT_COLUMNS = ("model", "target", "precision", "status", "checked with", "metric", "samples")


def print_summary(report: RunReport, output: str, *, everything: bool = False) -> None:
    output = output.rstrip("/")
    show([*_summary(report, output, everything), line(), *_whereabouts(report, output)])


def _summary(report: RunReport, output: str, everything: bool) -> Iterator[Text]:
    for block in _blocks(attention.alarms(report), report, output, everything):
        yield from (*block, line())
    if len(report.variants) > MAX_ROWS and not everything:
        yield from _counts_by_target(report)
        yield line(f"`convert-fleet report {shlex.quote(output)} --all` lists every variant.", "dim")
    elif report.variants:
        yield from _variants(report.variants, _COLUMNS)
    if report.status_counts["built"]:
        yield line(f"built: {headlines.BUILT_MEANS}", "dim")
    if len(report.variants) <= MAX_ROWS or everything:
        if scored := [row for row in report.variants if row.task_metric]:
            yield from (line(), *_variants(scored, _SCORE_COLUMNS))
        if recommended := _recommended(report):
            yield from (line(), line("Recommended:", "bold"), *recommended)
    for concerns in (attention.warnings(report), attention.problems(report)):
        for block in _blocks(concerns, report, output, everything):
            yield from (line(), *block)
    yield line()
    yield line(headlines.headline(report), "bold green" if report.ok else "bold red")
    yield line(headlines.work_done(report))


def _whereabouts(report: RunReport, output: str) -> Iterator[Text]:
    quoted, published = shlex.quote(output), [row.variant for row in report.variants if row.ok]
    yield line(f"Output:    {output}")
    if published:
        yield line(f"Releases:  {output}/models, such as {output}/{min(published).folder}")
    if not report.interrupted:  # which may have had no time for its page
        fetching = f" (`convert-fleet report {quoted} --html FILE` fetches it)" if "://" in output else ""
        yield line(f"Report:    {output}/{run_folder(report.run_id)}/report.html{fetching}")
    if report.ok and published:
        lenient = " --no-strict" if report.status_counts["built"] else ""
        yield line(f"Next:      `convert-fleet verify {quoted}{lenient}` tries the releases on this machine.")
    elif not report.ok:
        first = "Run again" if report.interrupted else "Fix the causes above and run again"
        yield line(f"Next:      {first}. Finished stages are cached.")


def _blocks(
    concerns: list[attention.Concern], report: RunReport, output: str, everything: bool
) -> Iterator[list[Text]]:
    shown = concerns if everything else concerns[:MAX_CONCERNS]
    folder = f"{output}/{run_folder(report.run_id)}"
    yield from (list(_concern(concern, folder, everything)) for concern in shown)
    if hidden := len(concerns) - len(shown):
        yield [line(f"... and {hidden:,} more: see `convert-fleet report {shlex.quote(output)} --all`.")]


def _variants(rows: list[VariantRow], wanted: dict[str, Callable[[VariantRow], str]]) -> list[Text]:
    """Without the columns that no variant fills."""
    ordered = sorted(rows, key=lambda row: row.variant)
    columns = {name: [cell(row) for row in ordered] for name, cell in wanted.items()}
    filled = {name: cells for name, cells in columns.items() if set(cells) != {wording.ABSENT}}
    return table(list(filled), zip(*filled.values(), strict=True), left=TEXT_COLUMNS)


def _recommended(report: RunReport) -> list[Text]:
    """Only where there was a choice."""
    choices = Counter((row.model, row.target) for row in report.variants)
    chosen = (row for row in report.variants if row.recommended or row.recommended_reason)
    return [
        line(f"  {row.variant}: {row.recommended_reason}" if row.recommended_reason else f"  {row.variant}")
        for row in sorted(chosen, key=lambda row: row.variant)
        if choices[row.model, row.target] > 1
    ]


def _counts_by_target(report: RunReport) -> list[Text]:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in report.variants:
        counts[row.target, row.precision].update([row.status, *(["recommended"] if row.recommended else [])])
    statuses = [name for name in (*STATUSES, "recommended") if any(each[name] for each in counts.values())]
    rows = [(*group, *(f"{counts[group][status]:,}" for status in statuses)) for group in sorted(counts)]
    return table(["target", "precision", *statuses], rows, left=TEXT_COLUMNS)


def _concern(concern: attention.Concern, folder: str, everything: bool) -> Iterator[Text]:
    names = wording.some_of(concern.variants, None if everything else MAX_NAMES) or "this run"
    yield Text.assemble(line(concern.title, STYLES[concern.kind]), line(f": {names}"))
    lines = concern.text.strip().split("\n")
    if not everything:
        lines = [wording.shorten(text, MAX_LINE_LENGTH) for text in lines]
        if (left_out := len(lines) - MAX_ERROR_LINES) > 1:
            # The cause is usually at the start of a long error, and the remedy at its end.
            half = MAX_ERROR_LINES // 2
            lines = [*lines[:half], f"... {left_out:,} more lines ...", *lines[-half:]]
    yield from (line(f"  {text.expandtabs(4)}") for text in lines)
    if concern.log:
        yield line(f"  log: {folder}/{concern.log}", "dim")
