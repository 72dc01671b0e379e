"""Handing a graph to TensorRT's parser, in the words that all its releases read alike."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx

# Opset 20 renamed them. Parsers up to TensorRT 11.1 at least take the new names for `nearest`, silently.
_OLD_GRID_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def parse(parser: Any, file: Path) -> bool:
    """The file stays as it is, since ONNX Runtime takes only the names of the graph's own opset."""
    if respelt := _respelt(file):
        return bool(parser.parse(respelt, str(file)))  # by the path it finds the weights in a second file
    return bool(parser.parse_from_file(str(file)))


def _respelt(file: Path) -> bytes | None:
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
    return model.SerializeToString() if modes else None


def _with_nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_nested(attribute.g.node)
