"""Reading .npy, .npz and safetensors files by the row, wherever it lies."""

import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any, NamedTuple

import ml_dtypes  # noqa: F401 - lets safetensors hand bfloat16 to numpy
import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from pipeline.conversion.data.readers.reading import MAX_SAMPLE_BYTES, Reading, blamed_on, too_large
from pipeline.conversion.data.readers.spread import Part
from pipeline.conversion.data.records import DataFile, Record, SampleError
from pipeline.core.signature import TensorSpec
from pipeline.runtime.preprocess.conforming import in_order, wrong_shape
from pipeline.runtime.preprocess.layout import shown_shape

_PARSE_ERRORS = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError, NotImplementedError)
_LABEL = " label "  # starts the names of the labels' arrays, and of no input
_LARGE_MEMBER_BYTES = 2**22
_MEMBER_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field that follow


class _Unread(NamedTuple):
    """An array that is not yet read."""

    shape: tuple[int, ...]
    whole: Callable[[], np.ndarray]
    row: Callable[[int], np.ndarray]


def named_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    return [_part(file, partial(_open_named, file, reading), reading) for file in files]


def npy_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    """Each file is the only input's, unless the files are named after the inputs."""
    signature = reading.layout.signature
    by_stem = {file.path.stem: file for file in files}
    if len(by_stem) == len(files) and all(spec.name in by_stem for spec in signature.inputs):
        chosen = replace(reading, columns=()).by_input(by_stem)
        shown = " and ".join(file.shown for file in chosen.values())
        together = chosen[signature.inputs[0].name]._replace(shown=shown)
        return [_part(together, partial(_open_npy, chosen), replace(reading, file_count=1))]
    are_shards = len({re.sub(r"\d+", "", stem) for stem in by_stem}) == 1

    def open_one(file: DataFile, held: ExitStack) -> dict[str, _Unread]:
        stored, spec = _open_npy(in_order([file], signature), held), signature.inputs[0]
        if not are_shards and len(stored[spec.name].shape) >= len(spec.shape):
            warning = f"Every .npy file of the data was read as {spec.name}, even one of labels."
            reading.warnings[f"{warning} To read only one, name it {spec.name}.npy."] = None
        return stored

    return [_part(file, partial(open_one, file), reading) for file in files]


def _open_npy(files: Mapping[str, DataFile], held: ExitStack) -> dict[str, _Unread]:
    stored = {}
    for name, file in files.items():
        with blamed_on(file, *_PARSE_ERRORS):
            stored[name] = _from_npy(held.enter_context(file.path.open("rb")))
    return stored


def _open_named(file: DataFile, reading: Reading, held: ExitStack) -> dict[str, _Unread]:
    if file.path.suffix.lower() == ".npz":
        archive = held.enter_context(zipfile.ZipFile(file.path))
        found = {
            member.filename.removesuffix(".npy"): partial(_from_member, file, archive, member, held)
            for member in archive.infolist()
        }
    else:
        tensors = held.enter_context(safe_open(file.path, "numpy"))
        found = {name: partial(_from_safetensors, tensors, name) for name in tensors.keys()}  # noqa: SIM118
    labels = [found.pop(name) for name in reading.labels.columns_among(found)]
    stored = {name: opener() for name, opener in reading.by_input(found).items()}
    wanted = labels if reading.labels.are_wanted else []
    return stored | {f"{_LABEL}{at}": opener() for at, opener in enumerate(wanted)}


def _part(file: DataFile, opener: Callable[[ExitStack], Mapping[str, _Unread]], reading: Reading) -> Part:
    """Closed until it is read, since a set may have more files than a process can hold open."""
    with blamed_on(file, *_PARSE_ERRORS), ExitStack() as held:
        shapes = {name: array.shape for name, array in opener(held).items()}
        specs = reading.layout.signature.inputs
        varying = [spec.name for spec in specs if _has_samples(spec, shapes[spec.name], reading)]
        if len({shapes[name][0] for name in varying}) > 1:
            shown = ", ".join(f"{name} {shown_shape(shapes[name])}" for name in varying)
            raise SampleError(
                f"its arrays differ on axis 0: {shown}", "Give each input the same number of samples."
            )
        size = shapes[varying[0]][0] if varying else 1
        labels = [name for name in shapes if name.startswith(_LABEL)]
        if varying and (wrong := [shapes[name] for name in labels if shapes[name][:1] != (size,)]):
            raise SampleError(
                f"it has {size} samples, and its labels have shape {shown_shape(wrong[0])}",
                "Give one label for each sample, along axis 0.",
            )

    def read(positions: Sequence[int]) -> Iterator[Record]:
        with blamed_on(file, *_PARSE_ERRORS), ExitStack() as held:
            stored = dict(opener(held))
            answers = [stored.pop(name) for name in labels]
            constant = {name: array.whole() for name, array in stored.items() if name not in varying}
            for number in positions:
                where = f"{file.shown}, sample {number}" if varying else file.shown
                reading.labels.note_cells(where, [a.row(number) if varying else a.whole() for a in answers])
                yield Record(where, constant | {name: stored[name].row(number) for name in varying})

    return Part(size, read)


def _has_samples(spec: TensorSpec, shape: tuple[int, ...], reading: Reading) -> bool:
    """Whether axis 0 counts samples. If not, the array is one sample, or is shared by all."""
    rank = len(spec.shape)
    if reading.layout.batch_axis(spec) is None:
        return len(shape) > rank
    if reading.file_count > 1 and len(shape) == rank - 1:
        return False
    fixed = zip(reversed(spec.shape[1:]), reversed(shape), strict=False)
    is_wrong = len(shape) not in (rank, rank + 1) or (
        reading.layout.batch_axis(spec) == 0
        and any(isinstance(dim, int) and dim != size for dim, size in fixed)
    )
    # Raw pixels, waves and texts have shapes of their own; one number a sample may lack its axis.
    if not shape or (is_wrong and not reading.raw and spec.shape[1:] != (1,)):
        raise wrong_shape(spec, shape)
    return True


def _from_member(
    file: DataFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo, held: ExitStack
) -> _Unread:
    """zipfile seeks by reading, which only a compressed member needs."""
    if member.compress_type != zipfile.ZIP_STORED or member.file_size < _LARGE_MEMBER_BYTES:
        return _from_npy(held.enter_context(archive.open(member)))
    stream = held.enter_context(file.path.open("rb"))
    stream.seek(member.header_offset)
    stream.seek(sum(_MEMBER_HEADER.unpack(stream.read(_MEMBER_HEADER.size))), 1)
    return _from_npy(stream)


def _from_npy(stream: IO[bytes]) -> _Unread:
    """numpy can map a plain file but not a member of a zip, so the rows are read from the stream."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(stream)
    start = stream.tell()
    if dtype.hasobject:
        raise SampleError(
            "it holds pickled Python objects, which are not safe to load",
            "Save plain arrays; samples of unequal shape can go in a file each.",
        )

    def read(part: tuple[int, ...], position: int = 0) -> np.ndarray:
        size = math.prod(part) * dtype.itemsize
        if size > MAX_SAMPLE_BYTES:
            raise too_large("an array in column order" if by_column else "a sample")
        stream.seek(start + position * size)
        if len(content := stream.read(size)) != size:
            raise EOFError("it ends inside an array")
        return np.frombuffer(content, dtype).reshape(part, order="F" if by_column else "C")

    whole = cache(partial(read, shape))
    return _Unread(shape, whole, (lambda row: whole()[row]) if by_column else partial(read, shape[1:]))


def _from_safetensors(tensors: Any, name: str) -> _Unread:
    view = tensors.get_slice(name)
    shape = tuple(view.get_shape())
    return _Unread(shape, partial(tensors.get_tensor, name), lambda row: view[row : row + 1][0])
