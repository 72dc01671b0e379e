"""Weights whose products cannot saturate.

An x86 without VNNI multiplies two uint8 inputs by two neighbouring int8 weights, and adds the products in 16
bits. Those hold 255 * 128, so no input can overflow them if each pair of weights adds up to 128 at most.

Weights here are [group, output channel, input channel, kernel position].
"""

import math

import numpy as np

from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.quantize.formats import NumberFormat, magnitude

_LEAST_WEIGHTS = 4096


def is_paired(layer: Layer) -> bool:
    """A small product would gain no time by its coarser steps, and ConvTranspose has no integer kernel."""
    return layer.op == "Conv" or (
        not layer.is_convolution and math.prod(layer.weight_shape) >= _LEAST_WEIGHTS
    )


def paired_scale(weight: np.ndarray, number_format: NumberFormat, limit: int) -> np.ndarray:
    """For each output channel, the finest scale at which weights fit the format, and pairs the limit."""
    peak = magnitude(weight, (2, 3))
    if _is_depthwise(weight):
        return number_format.scale_for(peak)
    pairs = 2 * peak if _pairs_are_unknown(weight) else magnitude(np.add(*_pairs(weight)), (2, 3))
    return number_format.scale_for(np.maximum(peak, pairs * np.float32(number_format.limit / limit)))


def limit_pairs(steps: np.ndarray, limit: int) -> None:
    """Take back, in place, what rounding has added to a pair beyond the limit."""
    if _is_depthwise(steps):
        return
    if _pairs_are_unknown(steps):
        steps.clip(-(limit // 2), limit // 2, out=steps)
        return
    first, second = _pairs(steps)
    total = first + second
    over = np.abs(total) > limit
    excess = total[over] - np.copysign(limit, total[over])
    first[over] -= np.trunc(excess / 2)
    second[over] -= excess - np.trunc(excess / 2)


def _pairs(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Neighbouring input channels. The last of an odd number stands alone."""
    return weight[:, :, :-1:2], weight[:, :, 1::2]


def _pairs_are_unknown(weight: np.ndarray) -> bool:
    """After an odd number of channels, a pair may span two positions of the kernel, so take any two."""
    channels, positions = weight.shape[2:]
    return channels == 1 or (channels % 2 == 1 and positions > 1)


def _is_depthwise(weight: np.ndarray) -> bool:
    """Its kernels widen each product by itself."""
    return weight.shape[0] > 1 and weight.shape[1:3] == (1, 1)
