"""Reading .npy, .npz and safetensors files one sample at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

import ml_dtypes  # noqa: F401 - lets safetensors hand bfloat16 to numpy
import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from pipeline.samples.conforming import by_input, in_order, wrong_shape
from pipeline.samples.layout import shown_shape
from pipeline.samples.reading import MAX_SAMPLE_BYTES, Reading, blamed_on, too_large
from pipeline.samples.records import DataFile, Record, SampleError
from pipeline.tensors.signature import TensorSpec

_PARSE_ERRORS = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError, NotImplementedError)


class _Stored(NamedTuple):
    """An array that is not yet read."""

    shape: tuple[int, ...]
    whole: Callable[[], np.ndarray]
    rows: Callable[[], Iterator[np.ndarray]]


_Opener = Callable[[], _Stored]


def read_named(file: DataFile, reading: Reading) -> Iterator[Record]:
    with blamed_on(file, *_PARSE_ERRORS), ExitStack() as held:
        if file.path.suffix.lower() == ".npz":
            archive = held.enter_context(zipfile.ZipFile(file.path))
            found = {
                name.removesuffix(".npy"): partial(_from_npy, held.enter_context(archive.open(name)))
                for name in archive.namelist()
            }
        else:
            tensors = held.enter_context(safe_open(file.path, "numpy"))
            found = {name: partial(_from_safetensors, tensors, name) for name in tensors.keys()}  # noqa: SIM118
        yield from _records(file.shown, _for_inputs(found, reading), reading)


def read_npy(files: list[DataFile], reading: Reading) -> Iterator[Record]:
    """Each file is the only input's, unless the files are named after the inputs."""
    signature = reading.layout.signature
    by_stem = {file.path.stem: file for file in files}
    named = len(by_stem) == len(files) and all(spec.name in by_stem for spec in signature.inputs)
    are_shards = len({re.sub(r"\d+", "", stem) for stem in by_stem}) == 1
    for group in [by_stem] if named else ({"": file} for file in files):
        first = group[signature.inputs[0].name if named else ""]
        with blamed_on(first), ExitStack() as held:
            chosen = by_input(group, signature, reading.warnings) if named else in_order([first], signature)
            stored = {}
            for name, file in chosen.items():
                with blamed_on(file, *_PARSE_ERRORS):
                    stored[name] = _from_npy(held.enter_context(file.path.open("rb")))
            spec = signature.inputs[0]
            if not named and not are_shards and len(stored[spec.name].shape) >= len(spec.shape):
                warning = f"Every .npy file of the data was read as {spec.name}, even one of labels."
                reading.warnings[f"{warning} To read only one, name it {spec.name}.npy."] = None
            where = " and ".join(file.shown for file in chosen.values())
            with blamed_on(first._replace(shown=where), *_PARSE_ERRORS):
                yield from _records(where, stored, replace(reading, file_count=1) if named else reading)


def _for_inputs(found: Mapping[str, _Opener], reading: Reading) -> dict[str, _Stored]:
    if reading.columns:
        found = reading.renamed(found)
    return {
        name: opener() for name, opener in by_input(found, reading.layout.signature, reading.warnings).items()
    }


def _records(where: str, stored: Mapping[str, _Stored], reading: Reading) -> Iterator[Record]:
    specs = reading.layout.signature.inputs
    varying = [spec.name for spec in specs if _has_samples(spec, stored[spec.name].shape, reading)]
    constant = {name: array.whole() for name, array in stored.items() if name not in varying}
    if not varying:
        yield Record(where, constant)
        return
    if len({stored[name].shape[0] for name in varying}) > 1:
        shapes = ", ".join(f"{name} {shown_shape(stored[name].shape)}" for name in varying)
        raise SampleError(
            f"its arrays differ on axis 0: {shapes}", "Give each input the same number of samples."
        )
    for number, row in enumerate(zip(*(stored[name].rows() for name in varying), strict=True)):
        yield Record(f"{where}, sample {number}", constant | dict(zip(varying, row, strict=True)))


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


def _from_npy(stream: IO[bytes]) -> _Stored:
    """numpy can map a plain file but not a member of a zip, so the rows are read from the stream."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(stream)
    if dtype.hasobject:
        raise SampleError(
            "it holds pickled Python objects, which are not safe to load",
            "Save plain arrays; samples of unequal shape can go in a file each.",
        )

    def read(part: tuple[int, ...]) -> np.ndarray:
        size = math.prod(part) * dtype.itemsize
        if size > MAX_SAMPLE_BYTES:
            raise too_large("an array in column order" if by_column else "a sample")
        if len(content := stream.read(size)) != size:
            raise EOFError("it ends inside an array")
        return np.frombuffer(content, dtype).reshape(part, order="F" if by_column else "C")

    def rows() -> Iterator[np.ndarray]:
        return iter(read(shape)) if by_column else (read(shape[1:]) for _ in range(shape[0]))

    return _Stored(shape, partial(read, shape), rows)


def _from_safetensors(tensors: Any, name: str) -> _Stored:
    def widened(array: np.ndarray) -> np.ndarray:
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array

    view = tensors.get_slice(name)
    shape = tuple(view.get_shape())
    return _Stored(
        shape,
        lambda: widened(tensors.get_tensor(name)),
        lambda: (widened(view[row : row + 1])[0] for row in range(shape[0])),
    )
