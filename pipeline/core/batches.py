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
_MOST_BATCHES_A_FILE = 1024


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


class _IndexEntry(msgspec.Struct, omit_defaults=True):
    name: str
    arrays: list[str]  # safetensors keeps no order
    count: int
    size: int
    place: int = 0  # among the batches that share its file, which is named after the first


def write_batches(folder: Path, batches: Iterable[Batch], bytes_a_file: int = 0) -> int:
    """Write the batches one at a time, and return the number of real samples.

    Batches share a file until it has `bytes_a_file`, since each file costs a store a request.
    """
    folder.mkdir(parents=True, exist_ok=True)
    index: list[_IndexEntry] = []
    waiting: Arrays = {}
    place = size = 0
    for batch in batches:
        waiting |= {_key(name, place): np.asarray(array, order="C") for name, array in batch.arrays.items()}
        index.append(_IndexEntry(batch.name, list(batch.arrays), batch.count, batch.size, place))
        place, size = place + 1, size + sum(waiting[_key(name, place)].nbytes for name in batch.arrays)
        if size >= bytes_a_file or place == _MOST_BATCHES_A_FILE:
            save_file(waiting, _batch_file(folder, len(index) - place))
            waiting, place, size = {}, 0, 0
    if place:
        save_file(waiting, _batch_file(folder, len(index) - place))
    (folder / _INDEX_FILE).write_bytes(msgspec.json.encode(index))
    return count_samples(folder)


def read_batches(folder: Path, which: slice = slice(None)) -> Iterator[Batch]:
    """Read the batches one at a time, in the order they were written."""
    first, stored = None, {}
    for position, entry in list(enumerate(_read_index(folder)))[which]:
        if first != position - entry.place:
            first = position - entry.place
            stored = load_file(_batch_file(folder, first))
        arrays = {name: stored.pop(_key(name, entry.place)) for name in entry.arrays}
        yield Batch(entry.name, arrays, entry.count, entry.size)


def _key(name: str, place: int) -> str:
    return f"{place}:{name}" if place else name


def count_samples(folder: Path) -> int:
    return sum(entry.count for entry in _read_index(folder))


def _read_index(folder: Path) -> list[_IndexEntry]:
    return msgspec.json.decode((folder / _INDEX_FILE).read_bytes(), type=list[_IndexEntry])


def _batch_file(folder: Path, position: int) -> Path:
    return folder / f"{position:06d}.safetensors"
