"""The 2x2 tiled layout of PyTorch's Vulkan backend."""

from dataclasses import dataclass

import numpy as np

from pipeline.core.errors import ModelError


class ArrayError(ModelError, ValueError):
    """An array of the wrong shape or type."""


def pack(matrices: np.ndarray) -> np.ndarray:
    """`[K, N]` or `[B, K, N]` to `[B, 4, ceil(K/2), ceil(N/2)]`, padded with zeros.

    Element `(h, w)` goes to plane `2*(h%2) + (w%2)`, at `(h//2, w//2)`.
    """
    batch, height, width = as_three_dims(matrices.shape)
    matrices = matrices.reshape(batch, height, width)
    packed = np.zeros((batch, 4, (height + 1) // 2, (width + 1) // 2), matrices.dtype)
    for plane in range(4):
        part = matrices[:, plane // 2 :: 2, plane % 2 :: 2]
        packed[:, plane, : part.shape[1], : part.shape[2]] = part
    return packed


def unpack(packed: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    _, height, width = as_three_dims(sizes)
    batch, _, rows, columns = packed.shape
    tiles = packed.reshape(batch, 2, 2, rows, columns).transpose(0, 3, 1, 4, 2)
    return tiles.reshape(batch, 2 * rows, 2 * columns)[:, :height, :width].reshape(sizes).copy()


def as_three_dims(sizes: tuple[int, ...]) -> tuple[int, int, int]:
    batch, height, width = (1, 1, 1, *sizes)[-3:]
    return batch, height, width


@dataclass(frozen=True)
class PackedWeights:
    """All that a linear layer needs. An int8 weight stands for `(weight - zero_point) * scale`."""

    weight: np.ndarray  # packed; float or int8
    sizes: tuple[int, ...]  # [K, N] or [B, K, N]
    bias: np.ndarray  # packed; a single zero where there is none
    bias_sizes: tuple[int, ...] | None
    scale: np.ndarray  # float32, one for each of the N columns
    zero_point: np.ndarray  # int32, likewise

    @classmethod
    def of(
        cls,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        scale: np.ndarray | float = 1.0,
        zero_point: np.ndarray | int = 0,
    ) -> "PackedWeights":
        columns = weight.shape[-1:]
        return cls(
            weight=pack(weight),
            sizes=weight.shape,
            bias=pack(np.zeros(1, np.float32) if bias is None else bias),
            bias_sizes=None if bias is None else bias.shape,
            scale=np.broadcast_to(scale, columns).astype(np.float32),
            zero_point=np.broadcast_to(zero_point, columns).astype(np.int32),
        )
