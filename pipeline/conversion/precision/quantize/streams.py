"""Tensors between convolutions whose channels can be rescaled for nothing.

ReLU, max pooling and residual Adds commute with a positive factor for each channel. So where only those lie
between convolutions, smoothing folds into the convolutions that write the tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, insert_before, set_constant
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import constant, input_of, is_op, name_of, operand
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer, broadcasts, find_layers
from pipeline.conversion.precision.quantize.scheme import Scheme


@dataclass(eq=False)
class Stream:
    values: list[ir.Value]
    writers: list[Layer]
    readers: list[Layer]


def find_streams(layers: Sequence[Layer]) -> dict[ir.Value, Stream]:
    """The stream of each tensor that is in one."""
    convolutions = {layer.node: layer for layer in layers if layer.op == "Conv" and not layer.obstacle()}
    streams: dict[ir.Value, Stream] = {}
    seen: set[ir.Value] = set()
    for layer in convolutions.values():
        if layer.output in seen:
            continue
        values = list(_connected(layer.output))
        seen.update(values)
        makers = [node for value in values if not _commutes(node := value.producer())]
        readers = [convolutions[node] for v in values for node, _ in v.uses() if node in convolutions]
        is_closed = all(node in convolutions and _has_constant_bias(node) for node in makers)
        if readers and is_closed and not any(map(_leaves_graph, values)):
            stream = Stream(values, [convolutions[node] for node in makers if node], readers)
            streams.update(dict.fromkeys(values, stream))
    return streams


def fold_smoothing(model: ir.Model, scheme: Scheme, ranges: Ranges) -> None:
    """Rescale each smoothed stream at its writers. The graph, the scheme and the ranges all follow."""
    layers, fresh = find_layers(model.graph), FreshNames(model)
    skips = {layer: operand(*residual) for layer in layers if (residual := layer.residual())}
    streams = find_streams(layers)
    factors: dict[Stream | None, np.ndarray] = {}
    for stream in dict.fromkeys(streams.values()):
        chosen = (
            scheme.layers[layer.name].multiplier for layer in stream.readers if layer.name in scheme.layers
        )
        if (factor := next((vector for vector in chosen if vector is not None), None)) is not None:
            factors[stream] = factor
            _rescale_readers(fresh, stream, factor, scheme, ranges)
            model.graph.sort()
            for layer in stream.writers:
                _rescale_output(layer, factor, scheme)
    for layer, skip in skips.items():
        numbers, folded = scheme.layers.get(layer.name), factors.get(streams.get(skip))
        if numbers and not np.array_equal(np.asarray(numbers.skip_multiplier), np.asarray(folded)):
            scheme.layers[layer.name] = replace(numbers, skip_scale=None)  # it was chosen for another scaling


def _rescale_readers(
    fresh: FreshNames, stream: Stream, factor: np.ndarray, scheme: Scheme, ranges: Ranges
) -> None:
    """A reader that was not quantized for this factor gets the tensor as it was."""
    expecting = set()
    for layer in stream.readers:
        numbers = scheme.layers.get(layer.name)
        if numbers and numbers.multiplier is not None and np.array_equal(numbers.multiplier, factor):
            scheme.layers[layer.name] = replace(numbers, multiplier=None)
            expecting.add(layer.node)
    for value in stream.values:
        name = name_of(value)
        value.name = fresh(f"{name}/smoothed")
        if name in ranges.channels:
            low, high = np.array(ranges.channels[name]) * factor
            ranges.bounds[value.name] = (float(low.min()), float(high.max()))
        unaffected = expecting | {
            node for node in value.consumers() if _commutes(node) or is_op(node, "Shape")
        }
        others = [use for use in value.uses() if use.node not in unaffected]
        if others:
            reader, inverse = others[0].node, stream.writers[0].along_output(1 / factor)
            factors = add_constant(reader, fresh(f"{name}/unsmoothing"), inverse)
            restored = insert_before(reader, "Mul", [value, factors], name, value.dtype)
            for node, index in others:
                node.replace_input_with(index, restored)


def _rescale_output(layer: Layer, factor: np.ndarray, scheme: Scheme) -> None:
    if (bias := constant(input_of(layer.node, 2))) is not None:
        set_constant(layer.node, 2, bias * factor, f"{layer.name}/bias")
    if numbers := scheme.layers.get(layer.name):
        scale = scheme.format.scale_for(numbers.weight_scale * factor * scheme.format.limit)
        correction = None if numbers.correction is None else numbers.correction * factor
        scheme.layers[layer.name] = replace(numbers, weight_scale=scale, correction=correction)
    else:
        set_constant(layer.node, 1, layer.read_weight() * layer.along_weight(factor), f"{layer.name}/weight")


def _connected(start: ir.Value) -> Iterator[ir.Value]:
    waiting, seen = [start], {start}
    while waiting:
        value = waiting.pop()
        yield value
        for node in filter(_commutes, (value.producer(), *value.consumers())):
            neighbours = [v for v in (*node.inputs, *node.outputs) if v is not None and v not in seen]  # type: ignore[union-attr]
            seen.update(neighbours)
            waiting += dict.fromkeys(neighbours)


def _commutes(node: ir.Node | None) -> bool:
    if node is not None and is_op(node, "Add"):
        left, right = operand(node, 0), operand(node, 1)
        return left.shape is not None and right.shape is not None and not broadcasts(left, right)
    return node is not None and is_op(node, "Relu", "MaxPool") and len(node.outputs) == 1


def _has_constant_bias(node: ir.Node | None) -> bool:
    return node is not None and ((bias := input_of(node, 2)) is None or constant(bias) is not None)


def _leaves_graph(value: ir.Value) -> bool:
    return value.is_graph_output() or any(node.graph is not value.graph for node in value.consumers())
