"""Trying quantized layers on calibration samples."""

from collections.abc import Callable, Iterator, Sequence

from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.quantize.scheme import LayerScheme
from pipeline.conversion.precision.search.goal import Deviation, Goal
from pipeline.conversion.precision.search.rehearsal import Rehearsal
from pipeline.conversion.precision.search.simulation import Choice, Simulator, State
from pipeline.core.batches import Arrays, Batch

_BATCHES_AT_ONCE = 8  # their activations are in memory together


class Trials:
    """The batches are in a fixed order, and a trial on fewer samples takes the first."""

    def __init__(self, simulator: Simulator, rehearsal: Rehearsal, goal: Goal) -> None:
        self._simulator = simulator
        self._goal = goal
        self.rehearsal = rehearsal
        self.samples = rehearsal.samples

    def run(self, choice: Choice, samples: int, begun: Deviation | None = None) -> Deviation:
        """`begun` is the outcome of the same choice on fewer samples, which are not run again."""
        outputs = begun.outputs if begun else []
        part = self.rehearsal.first(max(samples, begun.samples if begun else 0))
        outputs = [*outputs, *self._outputs(part.inputs[len(outputs) :], choice)]
        return Deviation(outputs, part.expected, self._goal, self.rehearsal.yardsticks)

    def each_alone(self, layers: Sequence[Layer], samples: int) -> Iterator[Callable[[LayerScheme], float]]:
        """For each layer in turn, a function from its numbers to the error that it alone causes."""
        part = self.rehearsal.first(samples)
        state = self._simulator.start([batch.arrays for batch in part.inputs])
        for layer in layers:
            self._simulator.advance(state, until=layer)

            def error(numbers: LayerScheme, layer: Layer = layer, state: State = state) -> float:
                outputs = self._simulator.finish(state.copy(), {layer: numbers})
                return Deviation(outputs, part.expected, self._goal, self.rehearsal.yardsticks).error

            yield error

    def _outputs(self, batches: Sequence[Batch], choice: Choice) -> list[Arrays]:
        outputs = []
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            inputs = [batch.arrays for batch in batches[start:][:_BATCHES_AT_ONCE]]
            outputs += self._simulator.finish(self._simulator.start(inputs), choice)
        return outputs
