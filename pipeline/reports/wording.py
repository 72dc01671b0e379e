"""Numbers, counts and users' text, as every view of a report shows them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from pipeline.reports.rows import RunReport

ABSENT = "-"


def printable(text: str) -> str:
    """One line in which control characters are spelt out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def first_line(text: str, limit: int = 300) -> str:
    return shorten(printable(text.strip().partition("\n")[0][: limit + 1]), limit)


def number(value: float | None, spec: str) -> str:
    return ABSENT if value is None else format(value, spec)


def size(count: float | None) -> str:
    if count is None:
        return ABSENT
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def latency(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ABSENT
    return f"{milliseconds:.3g} ms" if milliseconds < 100 else f"{milliseconds:,.0f} ms"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def moment(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def some_of(names: Sequence[object], limit: int | None, separator: str = ", ") -> str:
    shown = separator.join(map(str, names[:limit]))
    return shown if limit is None or len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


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


def work_done(report: RunReport) -> str:
    text = f"Stages: {tally(report.outcome_counts)}."
    if report.saved_s:
        text += f" The cache saved {duration(report.saved_s)}."
    if report.gpu_seconds_held:
        text += f" GPUs: {duration(report.gpu_seconds_held)} held, {duration(report.gpu_seconds_used)} used."
    return text
