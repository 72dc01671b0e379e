"""What some rounding does to the outputs, on samples that it was not fitted to."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Protocol

import numpy as np

from pipeline.conversion.precision.search.goal import Deviation, Goal
from pipeline.conversion.precision.search.rehearsal import Rehearsal
from pipeline.core.batches import Arrays, Batch
from pipeline.runtime.judging.comparison import kl_divergences, log_probabilities

# Beyond chance: ONNX Runtime also rounds each product's input to 8 bits, and TensorRT to fp16.
_LEAST_MARGIN = 1.1
_VALUES_IN_CACHE = 1 << 17
_BROKEN = 1e9


class Outcome(Protocol):
    @property
    def error(self) -> float:
        """What the errors of independent layers add up to."""

    @property
    def slack(self) -> float:
        """The factor by which the size of the error may grow, with a margin still kept."""

    def missed(self) -> list[str]: ...


class Judge(Protocol):
    def __call__(self, outputs: Iterable[Arrays]) -> Outcome: ...


@dataclass(frozen=True)
class Averaged:
    """One figure that grows with the square of the error, and has a limit."""

    name: str
    sums: np.ndarray  # for each sample
    counts: np.ndarray
    limit: float

    def __str__(self) -> str:
        return f"{len(self.sums)} samples, {self.name} {self.error:.4g}"

    @property
    def error(self) -> float:
        mean = float(self.sums.sum() / (self.counts.sum() or 1))
        return mean if math.isfinite(mean) else _BROKEN

    @property
    def slack(self) -> float:
        scatter = np.nan_to_num(
            np.linalg.norm(self.sums - self.error * self.counts) / (self.counts.sum() or 1)
        )
        at_worst = _LEAST_MARGIN * self.error + 2 * float(scatter)  # two standard errors
        return math.sqrt(self.limit / at_worst) if at_worst else math.inf

    def missed(self) -> list[str]:
        text = f"{self.name} is {self.error:.4g}, above max_kl, which is {self.limit:.4g}"
        return [text] if self.error > self.limit else []


class ByLimits:
    """For a model of one pass."""

    def __init__(self, batches: Sequence[Batch], expected: Iterable[Arrays], goal: Goal) -> None:
        self._rehearsal, self._goal = Rehearsal(batches, ()).against(list(expected)), goal

    def __call__(self, outputs: Iterable[Arrays]) -> Deviation:
        return Deviation(list(outputs), self._rehearsal.expected, self._goal, self._rehearsal.yardsticks)


class ByDivergence:
    """For one output of a graph that generates. The reference waits on disk: logits would fill the memory.

    An encoder has no logits, so its states' squared relative error stands in for the divergence.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        expected: Iterable[Arrays],
        limit: float,
        is_logits: bool,
        scratch: Path,
    ) -> None:
        self._batches, self._limit, self._is_logits = batches, limit, is_logits
        self._folder = Path(mkdtemp(dir=scratch))
        for index, outputs in enumerate(expected):
            np.save(self._folder / f"{index}.npy", next(iter(outputs.values())))

    def __call__(self, outputs: Iterable[Arrays]) -> Averaged:
        figures = []
        for index, (batch, arrays) in enumerate(zip(self._batches, outputs, strict=True)):
            expected = np.load(self._folder / f"{index}.npy", mmap_mode="r")[: batch.count]
            pairs = zip(next(iter(arrays.values())), expected, strict=False)
            figures += [(_divergence if self._is_logits else _squared_error)(*pair) for pair in pairs]
        name = "the mean KL divergence" if self._is_logits else "the states' squared relative error"
        sums, counts = np.array(figures).T
        return Averaged(name, sums, counts, self._limit)


def _divergence(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    actual, expected = (np.asarray(each).reshape(-1, each.shape[-1]) for each in (actual, expected))
    rows, total = max(_VALUES_IN_CACHE // actual.shape[1], 1), 0.0
    for start in range(0, len(actual), rows):
        ours, theirs = (log_probabilities(each[start : start + rows]) for each in (actual, expected))
        total += float(kl_divergences(ours, theirs).sum())
    return total, len(actual)


def _squared_error(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    return float(np.square(actual - expected).sum()), float(np.square(expected).sum())
