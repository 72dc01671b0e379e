"""The 8-bit number formats: rounding to them, and scales that survive being stored in fp16."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.variants import Precision

FP16 = np.finfo(np.float16)


@dataclass(frozen=True)
class NumberFormat:
    name: Precision
    dtype: ir.DataType
    limit: float  # the largest magnitude
    min_opset: int  # the first whose Q/DQ takes it

    def snap(self, scaled: np.ndarray, zero: np.ndarray | None = None) -> np.ndarray:
        """The nearest values that the format holds, as QuantizeLinear finds them. Overwrites `scaled`."""
        if self.dtype.is_integer():
            top = self.limit - (0 if zero is None else float(zero))
            return np.rint(scaled.clip(top - 2 * self.limit - 1, top, out=scaled), out=scaled)
        scaled.clip(-self.limit, self.limit, out=scaled)
        return scaled.astype(self.dtype.numpy()).astype(np.float32)

    def scale_for(self, peak: np.ndarray | float) -> np.ndarray:
        """Scales that reach `peak`, one or one for each channel. They are above zero, also for dead channels.

        Where fp16 can hold them they are rounded up to it, so that fp16 and fp32 graphs quantize alike.
        """
        scale = np.asarray(peak, np.float32) / np.float32(self.limit)
        largest = scale.max()
        if largest == 0:
            return np.full_like(scale, FP16.smallest_normal)
        if not FP16.smallest_normal / 16 <= largest <= FP16.max:
            return np.asarray(np.maximum(scale, max(largest * 2**-20, np.finfo(np.float32).tiny)), np.float32)
        half = scale.astype(np.float16)
        half = np.where((half < scale) | (half == 0), np.nextafter(half, np.float16(np.inf)), half)
        return half.astype(np.float32)

    def spanning(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point that spread an integer format's steps over a range that holds zero."""
        low, high = min(low, 0), max(high, 0)
        scale = self.scale_for((high - low) * self.limit / (2 * self.limit + 1))
        return scale, np.asarray(np.rint(-low / scale) - self.limit - 1, np.float32)


INT8 = NumberFormat("int8", ir.DataType.INT8, 127, 13)
FP8 = NumberFormat("fp8", ir.DataType.FLOAT8E4M3FN, 448, 19)
FORMATS = {number_format.name: number_format for number_format in (INT8, FP8)}


def magnitude(array: np.ndarray, axes: tuple[int, ...] | None) -> np.ndarray:
    """The largest along the axes, found without a copy."""
    return np.maximum(array.max(axes, keepdims=True), -array.min(axes, keepdims=True))


def coarsened(values: np.ndarray | float) -> np.ndarray:
    """Rounded away from zero to 8 significant bits, which hides the last-bit noise of another batch size."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)).view(np.float32)
