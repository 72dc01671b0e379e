"""Samples parked on disk, so that they can be sorted into batches in constant memory."""

import hashlib
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np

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

    def load(self) -> Sample:
        self._stream.seek(self._offset)
        return pickle.load(self._stream)  # Only what `park` wrote: arrays of numbers.


def park(sample: Sample, spool: IO[bytes]) -> Parked:
    offset = spool.seek(0, 2)
    pickle.dump(sample, spool, protocol=5)
    return Parked(digest_of_arrays(sample.arrays.values()), spool, offset)
