"""The linear kernel: `x @ W + b` on packed weights, in float or with exact integer sums."""

import math

import numpy as np

from pipeline.runtime.runners.vulkan.device import Dispatch, Shape, Tensor, VulkanDevice
from pipeline.runtime.runners.vulkan.linear_shader import GROUP_COLUMNS, linear_shader
from pipeline.runtime.runners.vulkan.tiling import ArrayError, PackedWeights, as_three_dims

_TILE_ROWS = 8
# Up to here a sum of products of two differences of 8-bit values fits 32 bits.
_MAX_INTEGER_DEPTH = 2**31 // 255**2


class Linear:
    """Packed weights on a device. They are uploaded here, once."""

    def __init__(self, device: VulkanDevice, weights: PackedWeights) -> None:
        self._device = device
        self._sizes = weights.sizes
        self._bias_sizes = as_three_dims(weights.bias_sizes or ())
        self._is_int8 = weights.weight.dtype == np.int8
        # The four planes become the four components of a texel, so that one load fetches a whole tile.
        texels = np.ascontiguousarray(
            np.moveaxis(weights.weight, 1, -1), np.int8 if self._is_int8 else np.float32
        )
        bias = np.ascontiguousarray(np.moveaxis(weights.bias, 1, -1), np.float32)
        columns = np.stack([weights.scale, weights.zero_point], axis=1, dtype=np.float32)
        self._buffers = [
            device.upload(texels, f"A weight of shape {list(self._sizes)}"),
            device.upload(bias, "A bias"),
            device.upload(columns, "A weight's scales"),
        ]

    def output_shape(self, shape: Shape) -> Shape:
        *batch, depth, width = self._sizes
        rows, bias_rows = shape[-2] if len(shape) > 1 else 1, self._bias_sizes[1]
        batch_fits = not batch or len(shape) < 3 or 1 in (batch[0], shape[-3]) or batch[0] == shape[-3]
        if shape[-1:] != (depth,) or not batch_fits or bias_rows not in (1, rows):
            bias = f" and a bias of {bias_rows} rows" if bias_rows > 1 else ""
            raise ArrayError(
                f"An input of shape {list(shape)} does not fit a weight of {list(self._sizes)}{bias}"
            )
        return (*np.broadcast_shapes(shape[:-2], tuple(batch)), *shape[-2:-1], width)

    def prepare(self, x: Tensor, y: Tensor, encoding: tuple[float, int] | None = None) -> Dispatch:
        """With an encoding, which is a scale and a zero point, `x` holds quantized values. `y` is float."""
        batch, depth, width = as_three_dims(self._sizes)
        # All the rows that meet one matrix make one product.
        rows = x.size // depth if batch == 1 else math.prod(x.shape[-2:-1])
        products = y.size // max(rows * width, 1)
        products_per_input = batch if y.size // width > x.size // depth else 1

        tile_rows = _TILE_ROWS if rows >= _TILE_ROWS // 2 else 1
        row_tiles = math.ceil(rows / tile_rows)
        column_groups = math.ceil(width / GROUP_COLUMNS)
        integer = self._is_int8 and encoding is not None and depth <= _MAX_INTEGER_DEPTH
        settings = [
            *(rows, depth, width, products),
            *(batch, products_per_input, row_tiles, column_groups),
            *self._bias_sizes,
            *map(float, encoding or (1, 0)),
        ]
        return self._device.prepare(
            linear_shader(tile_rows, self._is_int8, "i32" if integer else "f32"),
            products * row_tiles * column_groups,
            settings,
            [x.buffer, *self._buffers, y.buffer],
            turns=depth // 2,
        )
