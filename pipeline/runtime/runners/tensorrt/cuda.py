"""The little of CUDA that running an engine takes: a stream, and named buffers on the device."""

from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart

from pipeline.core.errors import FleetError


class Buffers:
    def __init__(self) -> None:
        self._buffers: dict[str, tuple[int, int]] = {}  # address and size

    def reserve(self, name: str, size: int) -> int:
        """The address of a buffer of at least this size. It moves only when it has to grow."""
        size = max(size, 1)  # TensorRT wants an address for an empty tensor too
        if name in self._buffers and self._buffers[name][1] < size:
            _checked(cudart.cudaFree(self._buffers.pop(name)[0]))
        if name not in self._buffers:
            (address,) = _checked(cudart.cudaMalloc(size))  # aligned to 256 bytes, as TensorRT needs
            self._buffers[name] = (int(address), size)
        return self._buffers[name][0]

    def close(self) -> None:
        # Unchecked: after a kernel's fault this fails too, and must not hide the first error.
        while self._buffers:
            cudart.cudaFree(self._buffers.popitem()[1][0])


class CudaStream(Buffers):
    def __init__(self) -> None:
        super().__init__()
        (self._stream,) = _checked(cudart.cudaStreamCreate())
        self.handle = int(self._stream)

    def new_buffers(self) -> Buffers:
        """Memory that its holder frees, and that any stream may use."""
        return Buffers()

    def upload(self, name: str, array: np.ndarray) -> int:
        """Copy a C-ordered array to the named buffer, and return the buffer's address."""
        address = self.reserve(name, array.nbytes)
        self._copy(address, array.ctypes.data, array.nbytes, cudart.cudaMemcpyKind.cudaMemcpyHostToDevice)
        return address

    def download(self, name: str, array: np.ndarray, offset: int = 0) -> None:
        """Fill a C-ordered array from this byte of the named buffer on, by the next `synchronize`."""
        if array.nbytes:
            address = self._buffers[name][0] + offset
            self._copy(array.ctypes.data, address, array.nbytes, cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost)

    def synchronize(self) -> None:
        _checked(cudart.cudaStreamSynchronize(self._stream))

    def close(self) -> None:
        super().close()
        cudart.cudaStreamDestroy(self._stream)

    def _copy(self, to: int, source: int, size: int, direction: Any) -> None:
        _checked(cudart.cudaMemcpyAsync(to, source, size, direction, self._stream))


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != cudart.cudaError_t.cudaSuccess:
        raise FleetError(f"CUDA failed with {result[0].name}")
    return result[1:]
