"""The words that every view of a run shares."""

from pipeline.core.precisions import EXACT
from pipeline.core.wording import ABSENT, duration, number, plural, tally
from pipeline.reports.rows import SHARED_WITH, RunReport, VariantRow

BUILT_MEANS = "the engine's graph met the tolerance on a CPU; no matching GPU ran the engine."


def headline(report: RunReport) -> str:
    ending = "was interrupted after" if report.interrupted else "took"
    scope = f" (only {', '.join(report.only)})" if report.only else ""
    return (
        f"Run {report.run_id}{scope} {ending} {duration(report.wall_s)}. "
        f"{plural(len(report.variants), 'variant')}: {tally(report.status_counts)}. {deployed_alarm(report)}"
    ).rstrip()


def deployed_alarm(report: RunReport) -> str:
    count = len(report.deployed_failing)
    return f"{plural(count, 'deployed release')} no longer pass{'es' if count == 1 else ''}." if count else ""


def perplexities(row: VariantRow) -> str:
    if row.perplexity is None:
        return ABSENT
    return f"{row.perplexity:.2f} ({number(row.reference_perplexity, '.2f')})"


def speedup(row: VariantRow) -> str:
    """Absent for fp32, which is what the others are compared with."""
    return ABSENT if row.speedup is None or row.precision == EXACT.name else f"{row.speedup:.2f}x"


def score(value: float | None) -> str:
    """With the digits that tell 0.9812 from 0.9807, or one error in dollars from another."""
    if value is None:
        return ABSENT
    return format(value, ",.0f" if abs(value) >= 1000 else "#.4g")


def drop(row: VariantRow) -> str:
    if row.task_drop is None:
        return ABSENT
    if row.task_drop_low is None or row.task_drop_high is None:
        return f"{row.task_drop:.3g}"
    return f"{row.task_drop:.3g} ({row.task_drop_low:.2g} to {row.task_drop_high:.2g})"


def samples_scored(row: VariantRow) -> str:
    if row.task_samples is None:
        return ABSENT
    available = "" if row.task_samples_available is None else f" of {row.task_samples_available:,}"
    return f"{row.task_samples:,}{available}{', too few to tell' if row.task_conclusive is False else ''}"


def work_done(report: RunReport) -> str:
    shared = sum(row.outcome == "cached" and SHARED_WITH in (row.reason or "") for row in report.stages)
    counts: dict[str, int] = {str(outcome): count for outcome, count in report.outcome_counts.items()}
    counts |= {"cached": counts["cached"] - shared, "shared": shared}
    text = f"Stages: {tally(counts)}."
    if report.saved_s:
        text += f" The cache saved {duration(report.saved_s)}."
    if report.gpu_seconds_held:
        text += f" GPUs: {duration(report.gpu_seconds_held)} held, {duration(report.gpu_seconds_used)} used."
    return text
