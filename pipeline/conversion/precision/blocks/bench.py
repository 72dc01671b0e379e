"""The float graph in pieces, whose weights can be swapped without loading anything again."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import constant, name_of
from pipeline.conversion.precision.blocks.matrices import Matrix
from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.pieces import Piece, cut
from pipeline.conversion.precision.quantize.tables import lookups_of
from pipeline.core.batches import Arrays
from pipeline.runtime.graph.storage import let_go_of_read_weights

# What stands in for a matrix, as [input, output]. None leaves it as it is.
Swap = Callable[[Matrix], np.ndarray | None]


def unchanged(matrix: Matrix) -> None:
    return None


@dataclass(frozen=True)
class _Socket:
    matrix: Matrix
    original: np.ndarray  # as its reader takes it
    is_transposed: bool


@dataclass(frozen=True)
class Section:
    """A piece, and the layers whose input is ready just before it. They all have the same one."""

    piece: Piece
    layers: list[Layer]
    sockets: dict[str, _Socket]

    def reads(self, matrices: Collection[Matrix]) -> bool:
        return any(socket.matrix in matrices for socket in self.sockets.values())

    def run(self, states: Sequence[Arrays], swap: Swap = unchanged) -> Iterator[Arrays]:
        """A state is the tensors of one call that are still needed."""
        weights = {}
        for name, socket in self.sockets.items():
            other = swap(socket.matrix)
            array = socket.original if other is None else other.T if socket.is_transposed else other
            weights[name] = np.ascontiguousarray(array)
        for state in states:
            yield self.piece.still_needed(state | self.piece(state | weights))

    def advance(self, states: list[Arrays], swap: Swap = unchanged) -> None:
        """In place, so that the old states and the new are never all in memory."""
        for index, state in enumerate(self.run(states, swap)):
            states[index] = state
        let_go_of_read_weights()


class Bench:
    """It uses the model up. Only the named `outputs` are computed, or else all."""

    def __init__(
        self, model: ir.Model, matrices: Sequence[Matrix], threads: int, outputs: Collection[str] = ()
    ) -> None:
        for value in [each for each in model.graph.outputs if outputs and each.name not in outputs]:
            model.graph.outputs.remove(value)
        self._outputs = list(map(name_of, model.graph.outputs))
        sockets = _unplug(model, matrices)
        layers = {layer.node: layer for matrix in matrices for layer in matrix.layers}
        groups: dict[tuple[ir.Value, int] | None, list[Layer]] = {None: []}
        runs: list[list[ir.Node]] = [[]]
        for node in model.graph:
            if layer := layers.get(node):
                if (key := (layer.input, layer.channel_axis)) not in groups:
                    runs.append([])
                groups.setdefault(key, []).append(layer)
            runs[-1].append(node)
        self.sections = [
            Section(piece, group, {name_of(v): sockets[v] for v in piece.inputs if v in sockets})
            for piece, group in zip(cut(model, runs, threads), groups.values(), strict=True)
        ]

    def run(self, states: Sequence[Arrays], swap: Swap = unchanged, start: int = 0) -> Iterator[Arrays]:
        """The outputs, one call at a time, of states that have come as far as the section `start`."""
        states = list(states)
        for section in self.sections[start:-1]:
            section.advance(states, swap)
        for state in self.sections[-1].run(states, swap):
            yield {name: state[name] for name in self._outputs if name in state}


def _unplug(model: ir.Model, matrices: Sequence[Matrix]) -> dict[ir.Value, _Socket]:
    """Each reader of a matrix gets an input in its place. A session then keeps no copy of it."""
    fresh, sockets = FreshNames(model), {}
    for matrix in matrices:
        readers = [(each.node, 1, each.read_weight(), each.weight_axis == 0) for each in matrix.layers]
        if matrix.table:
            rows = np.asarray(constant(matrix.table))
            readers += [(lookup, 0, rows, True) for lookup in lookups_of(matrix.table)]
        for node, index, original, is_transposed in readers:
            value = ir.Value(name=fresh(f"{name_of(node)}/weights"), type=ir.TensorType(ir.DataType.FLOAT))
            node.replace_input_with(index, value)
            sockets[value] = _Socket(matrix, original, is_transposed)
    return sockets
