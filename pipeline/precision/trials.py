"""Trying quantized layers on calibration samples, at a counted cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.backends.onnxruntime import Session
from pipeline.precision.layers import Layer
from pipeline.precision.outcome import Goal, Outcome
from pipeline.precision.scheme import LayerScheme
from pipeline.precision.simulation import Choice, Simulator, State
from pipeline.tensors.batches import Arrays, Batch

_BATCHES_AT_ONCE = 8  # their activations are in memory together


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
            inputs, simulator = (
                [batch.arrays for batch in batches[start:][:_BATCHES_AT_ONCE]],
                self._simulator,
            )
            outputs += (
                simulator.finish(simulator.start(inputs), choice) if choice else simulator.exact(inputs)
            )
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
