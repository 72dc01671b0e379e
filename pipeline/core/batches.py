"""Batches of named arrays on disk: how samples and reference outputs travel between stages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import load_file, save_file

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]

BATCH_FOLDERS = ("validation", "shapes")  # what a variant is judged on: its samples, and its corners
_INDEX_FILE = "batches.json"


@dataclass(frozen=True)
class Batch:
    """The inputs or the outputs of one call to a model.

    Only the first `count` of the `size` samples on axis 0 are real. The rest repeat them, to fill a batch
    whose size is fixed or has a minimum, and must not be counted.
    """

    name: str
    arrays: Arrays
    count: int
    size: int


class _IndexEntry(msgspec.Struct):
    name: str
    arrays: list[str]  # safetensors keeps no order
    count: int
    size: int


def write_batches(folder: Path, batches: Iterable[Batch]) -> int:
    """Write the batches one at a time, and return the number of real samples."""
    folder.mkdir(parents=True, exist_ok=True)
    index = []
    for position, batch in enumerate(batches):
        arrays = {name: np.asarray(array, order="C") for name, array in batch.arrays.items()}
        save_file(arrays, _batch_file(folder, position))
        index.append(_IndexEntry(batch.name, list(arrays), batch.count, batch.size))
    (folder / _INDEX_FILE).write_bytes(msgspec.json.encode(index))
    return count_samples(folder)


def read_batches(folder: Path, which: slice = slice(None)) -> Iterator[Batch]:
    """Read the batches one at a time, in the order they were written."""
    for position, entry in list(enumerate(_read_index(folder)))[which]:
        arrays = load_file(_batch_file(folder, position))
        yield Batch(entry.name, {name: arrays[name] for name in entry.arrays}, entry.count, entry.size)


def count_samples(folder: Path) -> int:
    return sum(entry.count for entry in _read_index(folder))


def _read_index(folder: Path) -> list[_IndexEntry]:
    return msgspec.json.decode((folder / _INDEX_FILE).read_bytes(), type=list[_IndexEntry])


def _batch_file(folder: Path, position: int) -> Path:
    return folder / f"{position:06d}.safetensors"
