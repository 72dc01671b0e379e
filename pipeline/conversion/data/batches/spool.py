"""Samples parked on disk, so that they can be sorted into batches in constant memory."""

import hashlib
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np

from pipeline.conversion.data.records import Noted
from pipeline.runtime.preprocess.layout import Sample


def digest_of_arrays(arrays: Iterable[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


@dataclass(frozen=True)
class Parked:
    digest: bytes
    _stream: IO[bytes]
    _offset: int
    _offset_of_label: int

    def load(self) -> Sample:
        self._stream.seek(self._offset)
        return pickle.load(self._stream)  # Only what `park` wrote.

    def noted(self) -> Noted | None:
        self._stream.seek(self._offset_of_label)
        return pickle.load(self._stream)


def park(sample: Sample, spool: IO[bytes], noted: Noted | None = None) -> Parked:
    offset = spool.seek(0, 2)
    pickle.dump(sample, spool, protocol=5)
    offset_of_label = spool.tell()
    pickle.dump(noted, spool, protocol=5)
    return Parked(digest_of_arrays(sample.arrays.values()), spool, offset, offset_of_label)
