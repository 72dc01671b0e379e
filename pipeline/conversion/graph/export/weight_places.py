"""Finding a graph's weights in the files that they were loaded from, so that they are not stored again."""

import json
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from pipeline.conversion.checkpoint.source import holds_weights
from pipeline.runtime.graph.storage import FileOffset, mapped_from, weights_of
from pipeline.runtime.graph.wire import bytes_of

_START_BYTES = 256
_CHUNK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 100 << 20  # safetensors' own limit
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field, which follow it


def find_weights(model: ir.Model, folder: Path) -> dict[str, FileOffset]:
    """The weights whose very bytes are in one of the folder's files, each with its place in the folder."""
    candidates = _candidates(folder)
    found = {}
    for name, tensor in weights_of(model.graph).items():
        if tensor.dtype.bitwidth < 8:
            continue
        data = bytes_of(tensor)
        place = mapped_from(data)
        if not (place and place.file.is_relative_to(folder)):
            alike = candidates.get((data.size, data[:_START_BYTES].tobytes()), ())
            place = next((place for place in alike if _holds(place, data)), None)
        if place:
            found[name] = FileOffset(place.file.relative_to(folder), place.offset)
    return found


def _candidates(folder: Path) -> dict[tuple[int, bytes], list[FileOffset]]:
    """Where the files keep tensors, by each one's length and first bytes."""
    candidates = defaultdict(list)
    for file in sorted(folder.rglob("*")):
        if not (holds_weights(file.name) and file.is_file()):
            continue
        with file.open("rb") as stream:
            try:
                spans = _in_safetensors(stream) if file.suffix == ".safetensors" else _in_zip(stream)
                for offset, length in spans:
                    stream.seek(offset)
                    candidates[length, stream.read(_START_BYTES)].append(FileOffset(file, offset))
            except Exception:  # any file may lie beside the checkpoint, and a miss only costs a copy
                continue
    return candidates


def _in_safetensors(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    length = int.from_bytes(stream.read(8), "little")
    for name, entry in json.loads(stream.read(min(length, _MAX_HEADER_BYTES))).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield 8 + length + start, end - start


def _in_zip(stream: BinaryIO) -> Iterator[tuple[int, int]]:
    """torch.save stores each tensor as a member of its own, uncompressed."""
    for member in zipfile.ZipFile(stream).infolist():
        stream.seek(member.header_offset)
        skipped = sum(_ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size)))
        yield stream.tell() + skipped, member.file_size


def _holds(place: FileOffset, data: np.ndarray) -> bool:
    with Path(place.file).open("rb") as stream:
        stream.seek(place.offset)
        chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, data.size, _CHUNK_BYTES))
        return all(stream.read(chunk.size) == chunk.tobytes() for chunk in chunks)
