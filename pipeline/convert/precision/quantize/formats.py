"""The 8-bit number formats: rounding to them, and scales that survive being stored in fp16."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

FP16 = np.finfo(np.float16)


@dataclass(frozen=True)
class NumberFormat:
    name: str
    dtype: ir.DataType
    limit: float  # the largest magnitude

    def snap(self, scaled: np.ndarray) -> np.ndarray:
        """The nearest values that the format holds, as QuantizeLinear finds them. Overwrites `scaled`."""
        if self is INT8:
            return np.rint(scaled.clip(-128, 127, out=scaled), out=scaled)
        scaled.clip(-self.limit, self.limit, out=scaled)
        return scaled.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)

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


INT8 = NumberFormat("int8", ir.DataType.INT8, 127)
FP8 = NumberFormat("fp8", ir.DataType.FLOAT8E4M3FN, 448)
FORMATS = {"int8": INT8, "fp8": FP8}


def magnitude(array: np.ndarray, axes: tuple[int, ...] | None) -> np.ndarray:
    """The largest along the axes, found without a copy."""
    return np.maximum(array.max(axes, keepdims=True), -array.min(axes, keepdims=True))


def coarsened(values: np.ndarray | float) -> np.ndarray:
    """Rounded away from zero to 8 significant bits, which hides the last-bit noise of another batch size."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)).view(np.float32)
