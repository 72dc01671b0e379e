"""How far a trial moved the outputs, and whether the tolerance would hold on data that it did not see."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from pipeline.conversion.precision.search.rehearsal import Question
from pipeline.conversion.validate.measure import Metric, Pair, summarize
from pipeline.core.batches import Arrays, Batch
from pipeline.core.tolerance import Limits
from pipeline.runtime.judging.comparison import DECISIVE_MARGIN, by_sample, class_scores, real_samples
from pipeline.runtime.judging.figures import Figures, Metrics
from pipeline.runtime.judging.matching import matchings
from pipeline.runtime.judging.signal import Yardstick
from pipeline.runtime.judging.verdict import headline, judge_measured, least_matched_share

if TYPE_CHECKING:
    from pipeline.conversion.precision.search.forecast import Forecast

_BROKEN = 1e9  # the error of an output that cannot be compared
_FEWEST_UNMATCHED = 1e-3  # stands in for a tolerance that allows none


@dataclass(frozen=True)
class Goal:
    tolerance: Limits
    logits: Collection[str] = ()
    metric: Metric | None = None
    # Only steers: a forecast is too rough to reject by, so the labelled set has the last word.
    forecast: "Forecast | None" = None
    # Unseen data does a little worse: it is clipped more, and the search has not been fitted to it.
    least_margin: float = 1.1


class Deviation:
    """The outputs of one trial. A margin is a factor on their error, so it applies to every kind of limit.

    A reference batch that has a name is a corner of a profile.
    """

    def __init__(
        self,
        outputs: Sequence[Arrays],
        references: Sequence[Batch],
        goal: Goal,
        yardsticks: Mapping[str, Yardstick],
    ) -> None:
        self.outputs = outputs
        pairs = list(zip(outputs, references, strict=True))
        self._pairs = [pair for pair in pairs if not pair[1].name]
        self._corners = [pair for pair in pairs if pair[1].name]
        self.samples = sum(batch.count for _, batch in self._pairs)
        self._goal = goal
        self._amplified: dict[float, Metrics] = {}  # by factor: each costs a pass over every output
        self._yardsticks = yardsticks
        logits = goal.logits if goal.tolerance.by_kl_alone else ()
        self._metrics = summarize(self._pairs, logits, cases=self._corners)
        self._figures = self._metrics.outputs.values()

    def __str__(self) -> str:
        figures = vars(headline(self._metrics))
        worst = {name: f"{value:.4g}" for name, value in figures.items() if value is not None}
        if self._goal.forecast:
            worst["room for max_drop"] = f"{self.room:.3g}x"
        return ", ".join([f"{self.samples} samples", *(f"{name} {value}" for name, value in worst.items())])

    @cached_property
    def error(self) -> float:
        """Squared and relative, summed over the outputs: what independent layers add to."""
        corners = (self._error([pair], self._metrics.shapes[pair[1].name]) for pair in self._corners)
        return self._error(self._pairs, self._metrics.outputs) + sum(corners)

    def _error(self, pairs: Sequence[Pair], outputs: Mapping[str, Figures]) -> float:
        if self._goal.tolerance.by_kl_alone:  # it grows with the square of the logits' error
            return sum(
                _BROKEN if each.problem or each.kl is None else each.kl or 0 for each in outputs.values()
            )
        errors = (None if each.problem else each.relative_error for each in outputs.values())
        total = sum(_BROKEN if error is None else (error or 0) ** 2 for error in errors)
        tolerance = self._goal.tolerance
        unmatched = sum(1 - each.matched_share for each in outputs.values() if each.matched_share is not None)
        allowed = max(1 - least_matched_share(tolerance), _FEWEST_UNMATCHED)
        total += unmatched / allowed * tolerance.max_relative_error**2  # each layer loses its own detections
        if total >= _BROKEN or not tolerance.max_signal_error:
            return total
        signal = sum(
            self._yardsticks[name].mean_square(ours, theirs) * batch.count
            for actual, batch in pairs
            for name, ours, theirs in _side_by_side(actual, batch, self._yardsticks)
            if theirs.size
        )
        weight = (tolerance.max_relative_error / tolerance.max_signal_error) ** 2  # each by its own limit
        return total + weight * signal / sum(batch.count for _, batch in pairs)

    @property
    def margin(self) -> float:
        """The factor that unseen data may add to the error: larger where the samples disagree more."""
        spreads = ((f.error_spread or 0) / math.sqrt(f.samples or 1) for f in self._figures)
        return self._goal.least_margin + max(spreads)  # two standard errors of a root mean square

    @cached_property
    def room(self) -> float:
        """The factor by which the error may grow before the task's score drops too far."""
        pairs = [(outputs, batch) for outputs, batch in self._pairs if isinstance(batch, Question)]
        if not (self._goal.forecast and pairs) or any(figures.problem for figures in self._figures):
            return math.inf
        return self._goal.forecast.room(
            [batch for _, batch in pairs], lambda factor: (_amplified(*pair, factor) for pair in pairs)
        )

    def missed(self, factor: float = 1, corners: Collection[str] | None = None) -> list[str]:
        """On the samples, and at these corners or else at all."""
        if factor not in self._amplified:
            pairs, cases = (
                ((_amplified(outputs, batch, factor), batch) for outputs, batch in some)
                for some in (self._pairs, self._corners)
            )
            found = summarize(pairs, self._goal.logits, self._goal.metric, cases)
            self._amplified[factor] = replace(
                found,
                outputs=_with_unmatched(found.outputs, self._metrics.outputs, factor),
                shapes={
                    name: _with_unmatched(outputs, self._metrics.shapes[name], factor)
                    for name, outputs in found.shapes.items()
                },
            )
        metrics = self._amplified[factor]
        if corners is not None:
            metrics = replace(metrics, shapes={name: metrics.shapes[name] for name in corners})
        return judge_measured(metrics, self._goal.tolerance)

    def is_within_chance(self) -> bool:
        """Whether it keeps the tolerance but for one changed class, as a few dozen samples may show."""
        if self.room < 1:
            return False
        if not self.missed():
            return True
        metrics, limits = self._amplified[1], self._goal.tolerance
        counts = [each.decisive_samples for each in metrics.outputs.values() if each.decisive_samples]
        least = limits.min_decisive_agreement - 1 / max(counts) if counts else limits.min_decisive_agreement
        return not judge_measured(metrics, dataclasses.replace(limits, min_decisive_agreement=least))

    def corners_at_risk(self) -> list[str]:
        elsewhere = self.missed(self.margin, ())
        return [b.name for _, b in self._corners if self.missed(self.margin, [b.name]) != elsewhere]

    def is_safe(self, factor: float) -> bool:
        """Whether the tolerance should hold on unseen data whose error is this much larger."""
        if self.missed(factor) or factor > self.room:
            return False
        if self._goal.tolerance.by_kl_alone:
            return True
        allowed = (1 - self._goal.tolerance.min_decisive_agreement) / 2  # a count of rare events scatters
        if any(factor * (each.unequal_values or 0) > allowed * (each.values or 0) for each in self._figures):
            return False
        return all(_flip_rate(gaps, factor * changes) <= allowed for gaps, changes in self._leads)

    @cached_property
    def _leads(self) -> list[np.ndarray]:
        """For each logits output: the lead of the top class in each decision, and how far it moved."""
        return [
            np.hstack(
                [_lead(real_samples(o[name], b), real_samples(b.arrays[name], b)) for o, b in self._pairs]
            )
            for name in self._goal.logits
        ]

    @cached_property
    def slack(self) -> float:
        """The factor by which the error may grow (or, under 1, must shrink) with the margin still kept."""
        low, high = (0.0, 2.0) if self.is_safe(self.margin) else (-5.0, 0.0)
        for _ in range(6):
            middle = (low + high) / 2
            low, high = (middle, high) if self.is_safe(self.margin * 2**middle) else (low, middle)
        return 2**low


def _lead(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    actual, expected = class_scores(actual), class_scores(expected)
    rivals = np.argpartition(expected, -2, axis=1)[:, -2:]
    with np.errstate(invalid="ignore"):
        before, after = (np.diff(np.take_along_axis(rows, rivals, 1))[:, 0] for rows in (expected, actual))
        return np.nan_to_num(np.stack([before, np.abs(after - before)]))


def _flip_rate(gaps: np.ndarray, changes: np.ndarray) -> float:
    """The share of decisive samples that would change class, if any of the changes could befall any of them.

    A few dozen samples are too few to count a rate of 2% directly.
    """
    decisive = gaps[gaps >= DECISIVE_MARGIN]
    larger = len(changes) - np.searchsorted(np.sort(changes), decisive)
    return float(larger.mean() / len(changes) / 2) if decisive.size else 0.0  # half go the harmless way


def _side_by_side(
    outputs: Arrays, reference: Batch, names: Iterable[str]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each output and its reference, by sample or by matched detection."""
    matched = matchings(outputs, reference)
    for name in names:
        actual, expected = outputs[name], reference.arrays[name]
        if name in matched:
            yield name, *matched[name].of(actual, expected)
        else:
            yield name, by_sample(actual, reference), by_sample(expected, reference)


def _with_unmatched(
    amplified: dict[str, Figures], measured: Mapping[str, Figures], factor: float
) -> dict[str, Figures]:
    """Detections are lost in step with the error, which amplifying the matched ones does not show."""
    return amplified | {
        name: replace(amplified[name], matched_share=1 - factor * (1 - figures.matched_share))
        for name, figures in measured.items()
        if figures.matched_share is not None
    }


def _amplified(outputs: Arrays, reference: Batch, factor: float) -> Arrays:
    def amplified(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        if actual.dtype.kind != "f" or actual.shape != expected.shape:
            return actual
        with np.errstate(invalid="ignore"):
            return np.where(np.isfinite(expected), expected + (actual - expected) * factor, actual)

    matched, result = matchings(outputs, reference), {}
    for name, array in outputs.items():
        if matching := matched.get(name):
            result[name] = array.copy()
            rows = amplified(*matching.of(array, reference.arrays[name]))
            result[name][matching.images, matching.rows] = rows
        else:
            result[name] = amplified(array, reference.arrays[name])
    return result
