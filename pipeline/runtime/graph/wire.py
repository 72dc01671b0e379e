"""Reading and writing a model's protobuf around its weights.

The protobuf library copies a whole message each way, which costs three times the weights in memory.
Here it sees everything except the large `raw_data` fields, which are mapped or streamed.
"""

from collections.abc import Mapping
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.runtime.graph.fields import LENGTH_DELIMITED, split

Weights = Mapping[str, ir.TensorProtocol]

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER


def read_model(data: memoryview, min_bytes: int) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model without the bytes of its larger initializers, and those bytes by name."""
    rest, graphs = split(data, _GRAPH)
    model = onnx.ModelProto.FromString(rest)
    weights = {}
    for graph in graphs:
        rest, initializers = split(graph, _INITIALIZER)
        model.graph.MergeFromString(rest)
        for initializer in initializers:
            rest, raw_data = split(initializer, _RAW_DATA)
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
    for value in (number << 3 | LENGTH_DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
