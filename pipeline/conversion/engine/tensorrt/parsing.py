"""Handing a graph to TensorRT's parser, in a form that all its releases read alike and Triton can load."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

# Opset 20 renamed them. Parsers up to TensorRT 11.1 at least take the new names for `nearest`, silently.
_OLD_GRID_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def parse(parser: Any, file: Path) -> bool:
    """The file stays as it is, since ONNX Runtime takes only the names of the graph's own opset."""
    if rewritten := _rewritten(file):
        return bool(parser.parse(rewritten, str(file)))  # by the path it finds the weights in a second file
    return bool(parser.parse_from_file(str(file)))


def scalars_of(graph: onnx.GraphProto) -> list[str]:
    """The inputs and outputs that have no axis. A plan gives each the shape [1], as Triton needs."""
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
    return [name for name, its in types.items() if its.HasField("shape") and not its.shape.dim]


def _rewritten(file: Path) -> bytes | None:
    model = onnx.load(file, load_external_data=False)
    modes = [
        attribute
        for body in (model.graph, *model.functions)
        for node in _with_nested(body.node)
        for attribute in node.attribute
        if (node.op_type, attribute.name) == ("GridSample", "mode") and attribute.s in _OLD_GRID_MODES
    ]
    for mode in modes:
        mode.s = _OLD_GRID_MODES[mode.s]
    scalars = scalars_of(model.graph)
    for name in scalars:
        _give_an_axis(model.graph, name)
    return model.SerializeToString() if modes or scalars else None


def _give_an_axis(graph: onnx.GraphProto, name: str) -> None:
    inner, shape = f"{name}::scalar", f"{name}::shape"
    for node in _with_nested(graph.node):
        for names in (node.input, node.output):
            names[:] = [inner if each == name else each for each in names]
    for value in (*graph.value_info, *graph.initializer):  # an output may have been folded to a constant
        value.name = inner if value.name == name else value.name
    is_input = any(value.name == name for value in graph.input)
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones(0 if is_input else 1, np.int64), shape))
    if is_input:
        graph.node.insert(0, onnx.helper.make_node("Reshape", [name, shape], [inner], name=inner))
    else:
        graph.node.append(onnx.helper.make_node("Reshape", [inner, shape], [name], name=inner))
    declared = next(value for value in (*graph.input, *graph.output) if value.name == name)
    declared.type.tensor_type.shape.dim.add(dim_value=1)


def _with_nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_nested(attribute.g.node)
