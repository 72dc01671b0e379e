"""Trying quantized layers on calibration samples: how far the outputs move, and whether that is too far."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.backends.onnxruntime import Session
from pipeline.precision.layers import Layer
from pipeline.precision.scheme import LayerScheme
from pipeline.precision.simulation import Choice, Simulator, State
from pipeline.tensors.batches import Arrays, Batch
from pipeline.validation.measure import Metric, summarize
from pipeline.validation.verdict import judge_samples
from pipeline.zoo.schema import Tolerance

# Unseen data does a little worse: it is clipped more, and the search has not been fitted to it.
_LEAST_MARGIN = 1.1
_BATCHES_AT_ONCE = 8  # their activations are in memory together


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

    def slack(self) -> float:
        """The factor by which the error may grow (or, under 1, must shrink) with the margin still kept."""
        low, high = (-5.0, 0.0) if self.missed(self.margin) else (0.0, 2.0)
        for _ in range(6):
            middle = (low + high) / 2
            low, high = (low, middle) if self.missed(self.margin * 2**middle) else (middle, high)
        return 2**low


class Trials:
    """The batches are in a fixed order, and a trial on fewer samples takes the first."""

    def __init__(self, simulator: Simulator, batches: Sequence[Batch], goal: Goal | None) -> None:
        self._simulator = simulator
        self._batches = batches
        self._goal = goal
        self._references: list[Batch] = []
        self.samples = sum(batch.count for batch in batches)
        self.samples_run = 0.0  # the cost so far: samples through the whole graph

    def keep(self, samples: int) -> None:
        """Forget all but the first samples."""
        self._batches = self._first(samples)
        self.samples = sum(batch.count for batch in self._batches)

    def run(self, choice: Choice, samples: int, begun: Outcome | None = None) -> Outcome:
        """`begun` is the outcome of the same choice on fewer samples, which are not run again."""
        outputs = begun.outputs if begun else []
        references = self.references(max(samples, begun.samples if begun else 0))
        outputs = [*outputs, *self._outputs(self._batches[len(outputs) : len(references)], choice)]
        return Outcome(outputs, references, self._goal)

    def references(self, samples: int) -> list[Batch]:
        """The float graph's outputs for the first batches that hold this many samples."""
        wanted = self._first(samples)
        missing = wanted[len(self._references) :]
        for batch, outputs in zip(missing, self._outputs(missing, {}), strict=True):
            self._references.append(replace(batch, arrays=outputs))
        return self._references[: len(wanted)]

    def each_alone(self, layers: Sequence[Layer], samples: int) -> Iterator[Callable[[LayerScheme], float]]:
        """For each layer in turn, a function from its numbers to the error that it alone causes."""
        references = self.references(samples)
        state = self._simulator.start([batch.arrays for batch in self._batches[: len(references)]])
        for layer in layers:
            self._simulator.advance(state, until=layer)

            def error(numbers: LayerScheme, layer: Layer = layer, state: State = state) -> float:
                self.samples_run += sum(b.count for b in references) * self._simulator.share_after(layer)
                outputs = self._simulator.finish(state.copy(), {layer: numbers})
                return Outcome(outputs, references, self._goal).error

            yield error

    def own_errors(self, choice: Choice) -> dict[Layer, float]:
        """The relative error of each layer's own output, given float input, on the first batch."""
        state = self._simulator.start([self._batches[0].arrays])
        errors = {}
        for layer, numbers in choice.items():
            self._simulator.advance(state, until=layer)
            quantized = self._simulator.step(state.copy(), {layer: numbers})[0]
            exact = self._simulator.step(state, {})[0]
            errors[layer] = float(np.linalg.norm(quantized - exact) / (np.linalg.norm(exact) or 1))
        return errors

    def _first(self, samples: int) -> Sequence[Batch]:
        counts = np.cumsum([batch.count for batch in self._batches])
        return self._batches[: int(np.searchsorted(counts, samples)) + 1]

    def _outputs(self, batches: Sequence[Batch], choice: Choice) -> list[Arrays]:
        outputs = []
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            state = self._simulator.start([batch.arrays for batch in batches[start:][:_BATCHES_AT_ONCE]])
            outputs += self._simulator.finish(state, choice)
        self.samples_run += sum(batch.count for batch in batches)
        return outputs


def try_graph(graph: Path, exact: Path, batches: Sequence[Batch], goal: Goal | None, threads: int) -> Outcome:
    """The outcome of a graph that has been written, on ONNX Runtime."""

    def outputs(folder: Path) -> list[Arrays]:
        session = Session(folder, threads)
        return [session(batch.arrays) for batch in batches]

    references = [
        replace(batch, arrays=arrays) for batch, arrays in zip(batches, outputs(exact), strict=True)
    ]
    return Outcome(outputs(graph), references, goal)


def _amplified(outputs: Arrays, reference: Arrays, factor: float) -> Arrays:
    def amplified(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        if actual.dtype.kind != "f" or actual.shape != expected.shape:
            return actual
        with np.errstate(invalid="ignore"):
            return np.where(np.isfinite(expected), expected + (actual - expected) * factor, actual)

    return {name: amplified(array, reference[name]) for name, array in outputs.items()}
