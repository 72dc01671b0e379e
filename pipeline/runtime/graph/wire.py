"""Reading and writing a model's protobuf around its weights.

The protobuf library copies a whole message each way, which costs three times the weights in memory.
Here it sees everything except the large `raw_data` fields, which are mapped or streamed.
"""

from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir

Weights = Mapping[str, ir.TensorProtocol]

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def read_model(data: memoryview, min_bytes: int) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model without the bytes of its larger initializers, and those bytes by name."""
    rest, graphs = _split(data, _GRAPH)
    model = onnx.ModelProto.FromString(rest)
    weights = {}
    for graph in graphs:
        rest, initializers = _split(graph, _INITIALIZER)
        model.graph.MergeFromString(rest)
        for initializer in initializers:
            rest, raw_data = _split(initializer, _RAW_DATA)
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if raw_data and len(raw_data[-1]) >= min_bytes:
                weights[tensor.name] = raw_data[-1]
            elif raw_data:
                tensor.raw_data = bytes(raw_data[-1])
    return model, weights


def write_model(stream: IO[bytes], model: onnx.ModelProto, weights: Weights) -> None:
    """Write `model`, which is used up, with `weights` as further initializers."""
    graph = model.graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    headers = [_initializer_header(name, tensor) for name, tensor in weights.items()]
    graph_bytes = len(graph) + sum(map(len, headers)) + sum(tensor.nbytes for tensor in weights.values())
    stream.write(model.SerializeToString(deterministic=True) + _field_header(_GRAPH, graph_bytes) + graph)
    for header, tensor in zip(headers, weights.values(), strict=True):
        stream.write(header)
        write_tensor(stream, tensor)


def write_tensor(stream: IO[bytes], tensor: ir.TensorProtocol) -> None:
    """`tobytes` would copy it first."""
    stream.write(tensor.tobytes() if tensor.dtype.bitwidth < 8 else bytes_of(tensor).data)


def bytes_of(tensor: ir.TensorProtocol) -> np.ndarray:
    """For a type of whole bytes: a view if the tensor is contiguous, and else a copy."""
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def _initializer_header(name: str, tensor: ir.TensorProtocol) -> bytes:
    described = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
    start = described.SerializeToString() + _field_header(_RAW_DATA, tensor.nbytes)
    return _field_header(_INITIALIZER, len(start) + tensor.nbytes) + start


def _field_header(number: int, length: int) -> bytes:
    encoded = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def _split(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without field `number`, and the contents of each occurrence of that field."""
    rest, found = bytearray(), []
    for tag, start, content, end in _fields(message):
        if tag == number << 3 | _LENGTH_DELIMITED:
            found.append(message[content:end])
        else:
            rest += message[start:end]
    return bytes(rest), found


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and the offsets of its start, its content and its end."""
    start = 0
    while start < len(message):
        tag, content = _read_varint(message, start)
        kind = tag & 7
        if tag >> 3 == 0 or kind not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_WIDTHS):
            raise ValueError("it is not a protobuf message")
        if kind == _VARINT:
            _, end = _read_varint(message, content)
        elif kind == _LENGTH_DELIMITED:
            length, content = _read_varint(message, content)
            end = content + length
        else:
            end = content + _FIXED_WIDTHS[kind]
        if end > len(message):
            raise ValueError("it is cut off")
        yield tag, start, content, end
        start = end


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it is cut off")
