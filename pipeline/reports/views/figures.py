"""A variant's figures in words: each with its name, its limit, and what it was in an earlier run."""

from collections.abc import Callable
from typing import NamedTuple

from pipeline.core import wording
from pipeline.core.wording import ABSENT, number
from pipeline.reports.rows import VariantRow
from pipeline.reports.views import headlines

RELEASE_DIGITS = 12


class Figure(NamedTuple):
    name: str
    column: str  # of the row, and the key of its limit
    text: Callable[[VariantRow], str]
    is_held_up: bool = False  # its limit is a least value


class Limit(NamedTuple):
    text: str
    is_missed: bool


def _plain(name: str, column: str, spec: str, *, is_held_up: bool = False) -> Figure:
    return Figure(name, column, lambda row: number(getattr(row, column), spec), is_held_up)


def _unless_zero(name: str, column: str, spec: str) -> Figure:
    def text(row: VariantRow) -> str:
        return number(getattr(row, column) or (0 if column in row.limits else None), spec)

    return Figure(name, column, text, is_held_up=True)


_FIGURES = (
    Figure("Checkpoint", "checkpoint", lambda row: row.checkpoint or ABSENT),
    Figure("Metric", "task_metric", lambda row: row.task_metric or ABSENT),
    Figure("Score", "task_score", lambda row: headlines.score(row.task_score)),
    Figure("Reference score", "reference_score", lambda row: headlines.score(row.reference_score)),
    Figure("Drop (95% interval)", "task_drop", headlines.drop),
    Figure("Samples scored", "task_samples", headlines.samples_scored),
    _plain("Relative error", "relative_error", ".2g"),
    _plain("Signal error", "signal_error", ".2g"),
    _plain("Cosine", "cosine", ".5f", is_held_up=True),
    _plain("Mean KL divergence", "kl", ".2g"),
    Figure("Perplexity (PyTorch's)", "perplexity", headlines.perplexities),
    _plain("Tokens compared", "tokens_compared", ","),
    _plain("Top-1 agreement", "top1_agreement", ".1%", is_held_up=True),
    _plain("Matched detections", "matched_share", ".1%", is_held_up=True),
    _unless_zero("Quantized share", "quantized_share", ".0%"),
    Figure("Size", "artifact_bytes", lambda row: wording.size(row.artifact_bytes)),
    Figure("Latency", "latency_ms", lambda row: wording.latency(row.latency_ms)),
    _plain("Tokens a second", "tokens_per_second", ",.1f"),
    Figure("Speedup over fp32", "speedup", headlines.speedup),
    _unless_zero("Calibration samples", "calibration_samples", ","),
    Figure(
        "Checked with",
        "validation_data",
        lambda row: f"{row.validation_data} data" if row.validation_data else ABSENT,
    ),
    Figure("Ran on", "validated_on", lambda row: row.validated_on or ABSENT),
)
_SHARES = ("top1_agreement", "matched_share", "quantized_share")
_SCORES = ("task_score", "reference_score")  # these run as their metric does


def facts(row: VariantRow) -> dict[str, str]:
    """Those that it has, by name. One that rounding would bring within its limit has more digits."""
    texts = {figure.name: _text(figure, row) for figure in _FIGURES}
    return {name: text for name, text in texts.items() if text != ABSENT}


def limits(row: VariantRow) -> dict[str, Limit]:
    return {
        figure.name: Limit(
            f"{'at least' if _is_held_up(figure, row) else 'at most'} {_exact(figure, limit)}",
            _is_missed(figure, row),
        )
        for figure in _FIGURES
        if (limit := row.limits.get(figure.column)) is not None
    }


def before_and_after(old: VariantRow | None, new: VariantRow | None) -> list[tuple[str, str, str]]:
    """The name and the two values of each figure that differs. One that a stop left unmeasured does not."""
    if not (old and new):
        return []
    before, after = facts(old), facts(new)
    names = before.keys() | after.keys() if old.ok and new.ok else before.keys() & after.keys()
    pairs = ((name, before.get(name, ABSENT), after.get(name, ABSENT)) for name, *_ in _FIGURES)
    return [(name, was, now) for name, was, now in pairs if name in names and was != now]


def release_id(release: str | None) -> str:
    return release.rpartition("/")[2][:RELEASE_DIGITS] if release else ABSENT


def _text(figure: Figure, row: VariantRow) -> str:
    text = figure.text(row)
    if figure.column != "task_drop" and _is_missed(figure, row):
        rounded = float(text.replace(",", "").replace("%", "e-2"))
        if _is_within(figure, row, rounded):
            return _exact(figure, getattr(row, figure.column))
    return text


def _exact(figure: Figure, value: float) -> str:
    return f"{100 * value:.6g}%" if figure.column in _SHARES else f"{value:.6g}"


def _is_held_up(figure: Figure, row: VariantRow) -> bool:
    return row.task_higher_is_better is not False if figure.column in _SCORES else figure.is_held_up


def _is_missed(figure: Figure, row: VariantRow) -> bool:
    """The gate has the last word: nothing of a variant that passed is marked."""
    value = getattr(row, figure.column)
    return not (row.ok or value is None or figure.column not in row.limits or _is_within(figure, row, value))


def _is_within(figure: Figure, row: VariantRow, value: float) -> bool:
    limit = row.limits[figure.column]
    return value >= limit if _is_held_up(figure, row) else value <= limit
