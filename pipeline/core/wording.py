"""Numbers, counts and users' text, as every message and report shows them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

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
