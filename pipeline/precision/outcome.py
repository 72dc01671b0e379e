"""How far a trial moved the outputs, and whether the tolerance would hold on data that it did not see."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.tensors.batches import Arrays, Batch
from pipeline.validation.measure import Metric, summarize
from pipeline.validation.metrics import DECISIVE_MARGIN, class_scores, real_samples
from pipeline.validation.verdict import judge_samples
from pipeline.zoo.schema import Tolerance

# Unseen data does a little worse: it is clipped more, and the search has not been fitted to it.
_LEAST_MARGIN = 1.1


@dataclass(frozen=True)
class Goal:
    tolerance: Tolerance
    logits: Collection[str] = ()
    metric: Metric | None = None


class Outcome:
    """The outputs of one trial. A margin is a factor on their error, so it applies to every kind of limit."""

    def __init__(self, outputs: Sequence[Arrays], references: Sequence[Batch], goal: Goal | None) -> None:
        self.outputs = outputs
        self.samples = sum(batch.count for batch in references)
        self._pairs = list(zip(outputs, references, strict=True))
        self._goal = goal
        self._figures = summarize(self._pairs)["outputs"].values()

    @property
    def error(self) -> float:
        """Squared and relative, summed over the outputs: what independent layers add to."""
        errors = (figures.get("relative_error", 0) for figures in self._figures if "problem" not in figures)
        broken = any("problem" in figures for figures in self._figures)
        return 1e9 * broken + sum(1e9 if error is None else error**2 for error in errors)

    @property
    def margin(self) -> float:
        """The factor that unseen data may add to the error: larger where the samples disagree more."""
        spreads = ((f.get("error_spread") or 0) / math.sqrt(f.get("samples") or 1) for f in self._figures)
        return _LEAST_MARGIN + max(spreads)  # two standard errors of a root mean square

    def missed(self, factor: float = 1) -> list[str]:
        if self._goal is None:
            return []
        pairs = ((_amplified(outputs, batch.arrays, factor), batch) for outputs, batch in self._pairs)
        return judge_samples(summarize(pairs, self._goal.logits, self._goal.metric), self._goal.tolerance)

    def is_safe(self, factor: float) -> bool:
        """Whether the tolerance should hold on unseen data whose error is this much larger."""
        if self._goal is None:
            return True
        if self.missed(factor):
            return False
        allowed = (1 - self._goal.tolerance.min_decisive_agreement) / 2  # a count of rare events scatters
        labels = (figures for figures in self._figures if "unequal_values" in figures)
        if any(factor * figures["unequal_values"] > allowed * figures["values"] for figures in labels):
            return False
        return all(_flip_rate(gaps, factor * changes) <= allowed for gaps, changes in self._leads)

    @cached_property
    def _leads(self) -> list[np.ndarray]:
        """For each logits output: the lead of the top class in each decision, and how far it moved."""
        names = self._goal.logits if self._goal else ()
        return [
            np.hstack(
                [_lead(real_samples(o[name], b), real_samples(b.arrays[name], b)) for o, b in self._pairs]
            )
            for name in names
        ]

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


def _amplified(outputs: Arrays, reference: Arrays, factor: float) -> Arrays:
    def amplified(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        if actual.dtype.kind != "f" or actual.shape != expected.shape:
            return actual
        with np.errstate(invalid="ignore"):
            return np.where(np.isfinite(expected), expected + (actual - expected) * factor, actual)

    return {name: amplified(array, reference[name]) for name, array in outputs.items()}
