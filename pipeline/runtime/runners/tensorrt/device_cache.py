"""The keys and values of a batch that generates, which never leave the GPU."""

import math
from typing import Any, NamedTuple

import numpy as np

from pipeline.runtime.runners.protocol import Arrays


class OnDevice(NamedTuple):
    address: int
    shape: tuple[int, ...]


class DeviceCache:
    """A tensor that grows has two buffers, which take turns as the past and the present."""

    def __init__(self, buffers: Any, capacity: int) -> None:
        self.kept: dict[str, OnDevice] = {}  # by the input that takes it
        self._buffers, self._capacity = buffers, capacity

    def extend(self, runner: Any, inputs: Arrays, *, last_only: bool) -> np.ndarray:
        return runner.run_on_cache(inputs, self, last_only=last_only)

    def place(self, name: str, shape: tuple[int, ...], itemsize: int) -> OnDevice:
        """Where to write a tensor's next value. It has room for the whole capacity, so no step allocates."""
        batch, heads, length, *rest = shape
        room = length if ".encoder." in name else max(length, self._capacity)
        size = batch * heads * room * math.prod(rest) * itemsize
        address = self._buffers.reserve(name, size)
        if name in self.kept and self.kept[name].address == address:
            address = self._buffers.reserve(f"{name} again", size)
        return OnDevice(address, shape)

    def close(self) -> None:
        self.kept = {}
        self._buffers.close()
