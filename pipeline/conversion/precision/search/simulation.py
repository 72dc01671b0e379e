"""Running a float graph as if some of its layers were quantized, without writing a graph for each trial."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.queries import name_of, operand
from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.pieces import Piece, cut
from pipeline.conversion.precision.quantize.formats import NumberFormat
from pipeline.conversion.precision.quantize.scheme import LayerScheme
from pipeline.core.batches import Arrays

Choice = Mapping[Layer, LayerScheme]  # the other layers run in float


@dataclass
class State:
    """The tensors that are alive before step `position`, for each batch."""

    position: int
    values: list[Arrays]
    skip_scales: dict[ir.Node, np.ndarray]  # of the residual Adds that are still to come

    def copy(self) -> "State":
        return State(self.position, [dict(values) for values in self.values], dict(self.skip_scales))


class Simulator:
    """All batches pass one layer before any passes the next, so its weights are made only once."""

    def __init__(
        self, model: ir.Model, layers: Sequence[Layer], number_format: NumberFormat, threads: int
    ) -> None:
        self._model = model
        self._format = number_format
        self._layers = {layer.node: layer for layer in layers}
        self._skips = dict(filter(None, (layer.residual() for layer in layers)))
        self._pieces = cut(model, list(self._runs()), threads, {layer.output for layer in layers})
        self._positions = {piece.nodes[0]: position for position, piece in enumerate(self._pieces)}
        self._products = {
            layer: Piece(model, [layer.node], [layer.output], threads, [layer.weight]) for layer in layers
        }

    def start(self, inputs: Sequence[Arrays]) -> State:
        return State(0, [dict(arrays) for arrays in inputs], {})

    def step(self, state: State, choice: Choice) -> list[np.ndarray]:
        """Run the next piece. If that is a layer, returns its output for each batch."""
        piece = self._pieces[state.position]
        state.position += 1
        if layer := self._layers.get(piece.nodes[0]):
            self._run_layer(layer, state, choice.get(layer), piece)
            return [values[name_of(layer.output)] for values in state.values]
        self._run_others(piece, state)
        return []

    def advance(self, state: State, until: Layer) -> None:
        """Run in float, to just before a layer."""
        while state.position < self._positions[until.node]:
            self.step(state, {})

    def finish(self, state: State, choice: Choice) -> list[Arrays]:
        while state.position < len(self._pieces):
            self.step(state, choice)
        return [self._outputs(values) for values in state.values]

    def own_errors(self, choice: Choice, inputs: Arrays) -> dict[Layer, float]:
        """The relative error of each layer's own output, given float input."""
        state = self.start([inputs])
        errors = {}
        for layer, numbers in choice.items():
            self.advance(state, until=layer)
            quantized = self.step(state.copy(), {layer: numbers})[0]
            exact = self.step(state, {})[0]
            errors[layer] = float(np.linalg.norm(quantized - exact) / (np.linalg.norm(exact) or 1))
        return errors

    def _outputs(self, values: Arrays) -> Arrays:
        return {
            name_of(value): values[name_of(value)] if value.const_value is None else value.const_value.numpy()
            for value in self._model.graph.outputs
        }

    def _run_layer(self, layer: Layer, state: State, numbers: LayerScheme | None, piece: Piece) -> None:
        x_name, y_name = name_of(layer.input), name_of(layer.output)
        if numbers is None:
            weight = np.ascontiguousarray(layer.read_weight())
        else:
            weight = numbers.weight.astype(np.float32, order="C")
            weight *= layer.along_weight(numbers.weight_scale * _unit(numbers))
            if numbers.skip_scale is not None and (residual := layer.residual()):
                factor = 1 if numbers.skip_multiplier is None else layer.along_output(numbers.skip_multiplier)
                state.skip_scales[residual[0]] = numbers.skip_scale / factor
        for index, values in enumerate(state.values):
            x = values[x_name] if numbers is None else self._steps(layer, numbers, values[x_name])
            y = self._products[layer](values | {x_name: x, name_of(layer.weight): weight})[y_name]
            if numbers is not None and numbers.correction is not None:
                y += layer.along_output(numbers.correction)
            state.values[index] = piece.still_needed(values) | {y_name: y}

    def _steps(self, layer: Layer, numbers: LayerScheme, x: np.ndarray) -> np.ndarray:
        """The input in units of its scale, which has been moved into the weights."""
        factor = 1 / _unit(numbers)
        if numbers.multiplier is not None:
            factor = layer.along_input(numbers.multiplier * factor)
        if numbers.offset is None:
            scaled = x * factor
        else:
            scaled = x + layer.along_input(numbers.offset)
            scaled *= factor
        if numbers.input_scale is not None:
            return self._format.snap(scaled, numbers.input_zero)
        scale, zero = self._format.spanning(float(scaled.min(initial=0)), float(scaled.max(initial=0)))
        return self._format.snap(scaled / scale, zero) * scale

    def _run_others(self, piece: Piece, state: State) -> None:
        add = piece.nodes[0]
        scale = state.skip_scales.pop(add, None)
        for index, values in enumerate(state.values):
            feed = values
            if scale is not None:
                name = name_of(operand(add, self._skips[add]))
                feed = values | {name: self._format.snap(values[name] / scale) * scale}
            state.values[index] = piece.still_needed(values | piece(feed))

    def _runs(self) -> Iterator[list[ir.Node]]:
        nodes: list[ir.Node] = []
        for node in self._model.graph:
            if node in self._layers or node in self._skips:
                yield from filter(None, (nodes, [node]))
                nodes = []
            elif not self._only_arranges_weights(node):
                nodes.append(node)
        yield from filter(None, [nodes])

    def _only_arranges_weights(self, node: ir.Node) -> bool:
        """Such as the Transpose of a tied table. The layers get their weights directly."""
        uses = [use for value in node.outputs for use in value.uses()]
        return bool(uses) and all(use.node in self._layers and use.idx == 1 for use in uses)


def _unit(numbers: LayerScheme) -> np.ndarray:
    return np.ones((), np.float32) if numbers.input_scale is None else numbers.input_scale
