"""The calibration pass: samples stream through the float graph once, and leave only statistics."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.queries import constant_tensor, is_float, name_of, operand
from pipeline.conversion.precision.calibrate.statistics import Distribution, Statistics, input_key, skip_key
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.narrow.mask_constants import LARGEST_MASK_VALUE
from pipeline.conversion.precision.pieces import Piece, cut
from pipeline.conversion.precision.quantize.streams import find_streams
from pipeline.conversion.precision.rebatch import Rebatcher
from pipeline.core.batches import Arrays, Batch
from pipeline.core.errors import ModelError

_LAYERS_IN_A_PIECE = 4


def calibrate(
    model: ir.Model, batches: Iterable[Batch], rebatcher: Rebatcher, threads: int = 1
) -> Statistics:
    observer = _Observer(model, threads)
    for batch in batches:
        for inputs, weight in rebatcher.weighted_calls(batch):
            observer.observe(inputs, weight)
        observer.statistics.ranges.samples += batch.count
    return observer.statistics


class _Observer:
    def __init__(self, model: ir.Model, threads: int) -> None:
        self.statistics = Statistics()
        layers = find_layers(model.graph)
        self._layers = {layer.node: layer for layer in layers}
        self._keys: dict[str, dict[str, Layer]] = {}
        for layer in layers:
            for key in () if layer.obstacle() else filter(None, (input_key(layer), skip_key(layer))):
                self._keys.setdefault(key.rpartition("@")[0], {}).setdefault(key, layer)
        self._streams = {name_of(value) for value in find_streams(layers)}
        softmaxes = (node for node in model.graph if node.op_type == "Softmax")
        self._scores = {name_of(operand(node)): node.attributes.get_int("axis", -1) for node in softmaxes}
        wanted = {v for node in model.graph for v in node.outputs if is_float(v) and v.uses()}
        operands = [v for layer in layers for v in (*layer.node.inputs[:3], layer.output) if v and v.name]
        self._shapes = {
            name_of(v): t.shape.numpy() for v in operands if (t := constant_tensor(v)) is not None
        }
        stored = {layer.weight: layer.weight_shape for layer in layers if not layer.obstacle()}
        self._shapes |= {name_of(weight): shape for weight, shape in stored.items()}
        self._pieces = cut(
            model, list(self._runs(model.graph)), threads, wanted.union(operands) - stored.keys()
        )

    def observe(self, inputs: Arrays, weight: float) -> None:
        values = dict(inputs)
        self._record(inputs, weight)
        for piece in self._pieces:
            outputs = piece(values)
            self._record(outputs, weight)
            self._count_work(piece, weight)
            values = piece.still_needed(values | outputs)

    def _record(self, arrays: Arrays, weight: float) -> None:
        ranges = self.statistics.ranges
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                continue
            self._shapes[name] = array.shape
            if array.dtype != np.float32 or not array.size:
                continue
            lows, highs = self._extremes(name, array, weight)
            if name in self._streams:
                ranges.widen_channels(name, lows, highs)
            low, high = float(lows.min()), float(highs.max())
            if not math.isnan(low):
                ranges.widen(name, low, high)
            is_masked = name in self._scores and -math.inf < low <= LARGEST_MASK_VALUE
            if is_masked and array.max(self._scores[name]).min() <= LARGEST_MASK_VALUE:
                ranges.fully_masked.add(name)

    def _extremes(self, name: str, array: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
        """For each channel, in a stream. A tensor that may be quantized also adds to its distribution."""
        found = {}
        for key, layer in self._keys.get(name, {}).items():
            axis = int(key.rpartition("@")[2])
            distribution = Distribution.of(array, axis, weight)
            if not np.isfinite(distribution.total).all():
                raise ModelError(
                    f"On the calibration data, the float model feeds NaN or infinity to {layer.path}",
                    "Look for a sample that the model cannot take, such as one that is all padding.",
                )
            self.statistics.add(key, distribution)
            found[axis] = distribution.low, distribution.high
        if name in self._streams:
            others = (0, *range(2, array.ndim))
            return found.get(1) or (array.min(others), array.max(others))
        return next(iter(found.values()), None) or (np.fmin.reduce(array, None), np.fmax.reduce(array, None))

    def _count_work(self, piece: Piece, weight: float) -> None:
        for layer in filter(None, map(self._layers.get, piece.nodes)):
            self.statistics.ranges.add_work(layer.name, weight * layer.multiply_accumulates(self._shapes))

    def _runs(self, graph: ir.Graph) -> Iterator[list[ir.Node]]:
        """Few layers to a piece, since all of a piece's tensors are in memory together."""
        nodes: list[ir.Node] = []
        layers = 0
        for node in graph:
            layers += node in self._layers
            if layers > _LAYERS_IN_A_PIECE:
                yield nodes
                nodes, layers = [], 1
            nodes.append(node)
        yield nodes
