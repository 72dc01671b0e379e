"""A graph on disk: a folder with `model.onnx`, and `model.onnx.data` when it is large."""

import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from pipeline.core.errors import ModelError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.runtime.graph import wire
from pipeline.runtime.graph.ir_version import lowest_ir_version

DATA_FILE = "model.onnx.data"

# Protobuf stops at 2 GiB, and well before that a runtime needs several copies of a one-file model to read it.
MAX_INLINE_BYTES = 1 << 30
# Smaller tensors stay in the protobuf, where shape inference and TensorRT's parser look for them.
_WEIGHT_BYTES = 1024
_ALIGNMENT = 4096
_EXPORT_AGAIN = "Export or upload the model again."
_mappings: WeakKeyDictionary[mmap.mmap, Path] = WeakKeyDictionary()


class FileOffset(NamedTuple):
    """Where a tensor's bytes lie."""

    file: PurePath
    offset: int


def load_graph(folder: Path, file_name: str = GRAPH_FILE) -> ir.Model:
    """The graph, with its weights as read-only views of the mapped files."""
    path = folder / file_name
    try:
        proto, inline = wire.read_model(_map(path), _WEIGHT_BYTES)
        if not proto.graph.output:
            raise ValueError("it has no graph outputs")
        model = ir.serde.deserialize_model(proto)
        for name, data in inline.items():
            value = model.graph.initializers[name]
            assert value.const_value is not None
            value.const_value = _view(value.const_value, data)
        _map_external_data(model, path.parent)
    except (ValueError, DecodeError, ir.serde.SerdeError) as error:
        raise ModelError(f"{path} is not a usable ONNX model: {error}", _EXPORT_AGAIN) from error
    return model


def save_graph(model: ir.Model, folder: Path, elsewhere: Mapping[str, FileOffset] | None = None) -> None:
    """Write the graph one weight at a time. Equal graphs give equal bytes, and `model` is left as it was.

    The weights named in `elsewhere` are not written: the graph points at those places under `folder`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _without_weights(model.graph) as weights:
        proto = ir.serde.serialize_model(model)
    proto.ir_version = lowest_ir_version(proto, {tensor.dtype.value for tensor in weights.values()})
    for name, place in (elsewhere or {}).items():
        proto.graph.initializer.append(_external(name, weights.pop(name), place))
    for file in (GRAPH_FILE, DATA_FILE):  # not overwritten, since the graph may be mapped from them
        (folder / file).unlink(missing_ok=True)
    if sum(tensor.nbytes for tensor in weights.values()) > MAX_INLINE_BYTES:
        with (folder / DATA_FILE).open("wb") as stream:
            for name, tensor in weights.items():
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
                place = FileOffset(PurePath(DATA_FILE), stream.tell())
                proto.graph.initializer.append(_external(name, tensor, place))
                wire.write_tensor(stream, tensor)
        weights = {}
    with (folder / GRAPH_FILE).open("wb") as stream:
        wire.write_model(stream, proto, weights)
    let_go_of_read_weights()  # onnxscript's rules keep the last graph that they saw, into later stages


def weights_of(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """The initializers that are large enough to be kept outside the protobuf."""
    tensors = {name: value.const_value for name, value in graph.initializers.items()}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _WEIGHT_BYTES
    }


def mapped_from(array: np.ndarray) -> FileOffset | None:
    """The place in a loaded graph's files of which this contiguous array is a view, if it is one."""
    for mapping, file in _mappings.items():
        offset = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        if 0 <= offset < len(mapping):
            return FileOffset(file, offset)
    return None


def let_go_of_read_weights() -> None:
    """Stop holding the pages of loaded graphs that were read. They come back from the file when needed."""
    for mapping in _mappings:
        mapping.madvise(mmap.MADV_DONTNEED)


def _map(path: Path) -> memoryview:
    if not path.is_file():
        raise ModelError(f"{path} is missing", "Give the folder that holds the ONNX file and its data files.")
    if not path.stat().st_size:
        raise ModelError(f"{path} is empty", _EXPORT_AGAIN)
    with path.open("rb") as stream:
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings[mapping] = path
    return memoryview(mapping)


def _view(tensor: ir.TensorProtocol, data: memoryview) -> ir.TensorProtocol:
    if len(data) != tensor.nbytes:
        cut = f"{tensor.location} is cut off: " if isinstance(tensor, ir.ExternalTensor) else ""
        raise ValueError(f"{cut}{tensor.name} has {len(data)} of its {tensor.nbytes} bytes")
    if tensor.dtype.bitwidth < 8:
        packed = onnx.TensorProto(
            name=tensor.name, data_type=tensor.dtype.value, dims=tensor.shape.numpy(), raw_data=bytes(data)
        )
        return ir.serde.deserialize_tensor(packed)
    array = np.frombuffer(data, tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return ir.Tensor(array, tensor.dtype, name=tensor.name)


def _map_external_data(model: ir.Model, folder: Path) -> None:
    # onnx_ir's own mapping holds a descriptor for each tensor, and refuses the hard links of a node's cache.
    map_once: Callable[[Path], memoryview] = cache(_map)

    def mapped(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        location, start = PurePath(tensor.location), tensor.offset or 0
        if location.is_absolute() or ".." in location.parts:
            raise ValueError(f"the data of {tensor.name} is at {location}, outside the model's folder")
        return _view(tensor, map_once(folder / location)[start : start + tensor.nbytes])

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = mapped(value.const_value)
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, mapped(attribute.value))


@contextmanager
def _without_weights(graph: ir.Graph) -> Iterator[dict[str, ir.TensorProtocol]]:
    """Take the large initializers out of the graph for the length of the block."""
    initializers = list(graph.initializers.values())
    weights = weights_of(graph)
    for name in weights:
        graph.initializers.pop(name)
    try:
        yield weights
    finally:
        graph.initializers.clear()
        for value in initializers:
            graph.initializers.add(value)


def _external(name: str, tensor: ir.TensorProtocol, place: FileOffset) -> onnx.TensorProto:
    location, shape = place.file.as_posix(), ir.Shape(tensor.shape.numpy())
    return ir.serde.serialize_tensor(
        ir.ExternalTensor(location, place.offset, tensor.nbytes, tensor.dtype, shape=shape, name=name)
    )
