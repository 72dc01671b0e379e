"""A linear layer whose weights are packed once, and that runs on a Vulkan adapter."""

from functools import cached_property
from typing import Any

import numpy as np

from pipeline.runtime.runners.vulkan.device import default_device
from pipeline.runtime.runners.vulkan.elementwise import prepare_formula
from pipeline.runtime.runners.vulkan.linear import Linear
from pipeline.runtime.runners.vulkan.tiling import ArrayError, PackedWeights, unpack


class PackedLinear:
    """`x @ weight + bias`, for a float or int8 weight of shape `[K, N]` or `[B, K, N]`.

    The bias has no more dims than the weight, and broadcasts against the result. An int8 weight stands for
    `(weight - weight_zero_point) * weight_scale`, each a number or one for every column. Wherever an array is
    taken, so is a PyTorch tensor, and a quantized one brings its own scale and zero point.

    Packing and unpacking need only numpy. The first run uploads the weights.
    """

    def __init__(
        self, weight: Any, bias: Any = None, *, weight_scale: Any = None, weight_zero_point: Any = 0
    ) -> None:
        if getattr(weight, "is_quantized", False):
            weight, weight_scale, weight_zero_point = _parts_of_quantized(weight)
        weight, bias = _array(weight), None if bias is None else _array(bias)
        _check_weight_and_bias(weight, bias)
        if weight.dtype != np.int8 and (weight_scale is not None or np.any(_array(weight_zero_point))):
            raise ArrayError(f"A {weight.dtype} weight has no scale or zero point", "Pass an int8 weight.")
        weight_scale = 1.0 if weight_scale is None else weight_scale
        encoding = _encoding("weight", weight_scale, weight_zero_point, np.dtype(np.int8), weight.shape[-1])
        self._weights = PackedWeights.of(weight, bias, *encoding)
        # The device has its own copy, which a change here would not reach.
        self._weights.weight.flags.writeable = self._weights.bias.flags.writeable = False

    @property
    def packed_weight(self) -> np.ndarray:
        """`[B, 4, ceil(K/2), ceil(N/2)]`, in the weight's dtype."""
        return self._weights.weight

    @property
    def packed_bias(self) -> np.ndarray:
        """In the weight's layout, a vector as one row. Zero where there is no bias."""
        return self._weights.bias

    @property
    def weight_sizes(self) -> tuple[int, ...]:
        return self._weights.sizes

    @property
    def has_bias(self) -> bool:
        return self._weights.bias_sizes is not None

    def unpack(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The weight and the bias, exactly as they were given."""
        sizes = self._weights.bias_sizes
        bias = None if sizes is None else unpack(self.packed_bias, sizes)
        return unpack(self.packed_weight, self.weight_sizes), bias

    def run(self, x: Any) -> np.ndarray:
        """In float32. Leading dims broadcast as in numpy's matmul."""
        x = _array(x)
        if x.dtype.kind not in "fiub":
            raise ArrayError(f"The input is {x.dtype}", "Pass real numbers.")
        device = default_device()
        y = device.empty(self._kernel.output_shape(x.shape))
        device.submit([self._kernel.prepare(device.tensor(x), y)])
        return device.read(y)

    def run_quantized(
        self,
        x: Any,
        output_scale: float,
        output_zero_point: int,
        *,
        input_scale: float | None = None,
        input_zero_point: int = 0,
    ) -> np.ndarray:
        """From int8 or uint8 to the same type.

        Accumulates, adds the float bias, rounds half to even, adds the zero point and saturates.
        """
        if getattr(x, "is_quantized", False):
            x, input_scale, input_zero_point = _parts_of_quantized(x)
        x = _array(x)
        if x.dtype not in (np.int8, np.uint8) or input_scale is None:
            raise ArrayError(
                f"The input is {x.dtype}{' with no scale' if input_scale is None else ''}",
                "Pass int8 or uint8 values with `input_scale`, or a quantized tensor.",
            )
        scale, zero_point = _encoding("input", input_scale, input_zero_point, x.dtype)
        output_encoding = _encoding("output", output_scale, output_zero_point, x.dtype)

        device, limits = default_device(), np.iinfo(x.dtype)
        shape = self._kernel.output_shape(x.shape)
        sums, y = device.empty(shape), device.empty(shape)
        operands = [sums, *(device.tensor(number.reshape(())) for number in output_encoding)]
        accumulate = self._kernel.prepare(device.tensor(x), sums, (scale.item(), zero_point.item()))
        quantize = prepare_formula(device, "QuantizeLinear", operands, y, (limits.min, limits.max))
        device.submit([accumulate, quantize])
        return device.read(y).astype(x.dtype)

    @cached_property
    def _kernel(self) -> Linear:
        return Linear(default_device(), self._weights)

    def __getstate__(self) -> dict[str, Any]:
        return {"_weights": self._weights}


def _array(value: Any) -> np.ndarray:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    # numpy has neither quantized types nor bfloat16, and float32 holds their values.
    if value.is_quantized:
        value = value.dequantize()
    elif "bfloat16" in str(value.dtype):
        value = value.float()
    return value.detach().cpu().numpy()


def _parts_of_quantized(tensor: Any) -> tuple[Any, Any, Any]:
    if "per_tensor" in str(tensor.qscheme()):
        return tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()
    if tensor.q_per_channel_axis() % tensor.dim() != tensor.dim() - 1:
        raise ArrayError(
            "The tensor's scales are not along its last axis", "A weight is [K, N], with N scales."
        )
    return tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()


def _check_weight_and_bias(weight: np.ndarray, bias: np.ndarray | None) -> None:
    if weight.ndim not in (2, 3) or not weight.size:
        raise ArrayError(
            f"The weight has shape {list(weight.shape)}", "Pass [K, N] or [B, K, N], none of them 0."
        )
    if weight.dtype.kind != "f" and weight.dtype != np.int8:
        raise ArrayError(f"The weight is {weight.dtype}", "Pass floats or int8.")
    if bias is None:
        return
    if bias.dtype.kind != "f":
        raise ArrayError(f"The bias is {bias.dtype}", "Pass floats, also with an int8 weight.")
    if not (
        bias.size
        and bias.ndim <= weight.ndim
        and bias.shape[-1:] in ((), (1,), weight.shape[-1:])
        and bias.shape[:-2] in ((), (1,), weight.shape[:-2])
    ):
        raise ArrayError(
            f"A bias of shape {list(bias.shape)} does not fit a weight of {list(weight.shape)}",
            "Pass [N], [M, N], or for a batch of weights also [B, 1, N] or [B, M, N].",
        )


def _encoding(
    of: str, scale: Any, zero_point: Any, dtype: np.dtype, columns: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    scale, zero_point = _array(scale).astype(np.float32).ravel(), _array(zero_point).ravel()
    if not {scale.size, zero_point.size} <= {1, columns}:
        raise ArrayError(
            f"The {of} has {scale.size} scales and {zero_point.size} zero points",
            f"Pass one of each{f', or {columns}' if columns > 1 else ''}.",
        )
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise ArrayError(f"A scale of the {of} is not a finite number above zero")
    limits = np.iinfo(dtype)
    if not np.isin(zero_point, np.arange(limits.min, limits.max + 1)).all():
        raise ArrayError(f"A zero point of the {of} is not a whole number from {limits.min} to {limits.max}")
    return scale, zero_point
