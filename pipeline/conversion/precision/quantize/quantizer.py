"""The numbers of a quantized layer, from its weights and the statistics of its input."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pipeline.conversion.precision.calibrate.statistics import Statistics, input_key, skip_key
from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.quantize.clipping import clip_value
from pipeline.conversion.precision.quantize.formats import NumberFormat, coarsened, magnitude
from pipeline.conversion.precision.quantize.pairs import is_paired, limit_pairs, paired_scale
from pipeline.conversion.precision.quantize.scheme import LayerScheme
from pipeline.conversion.precision.quantize.smoothing import Smoother
from pipeline.core.precisions import Kernels

# How alike neighbouring pixels or frames are taken to be. Results hardly move between 0.5 and 0.95.
_NEIGHBOUR_CORRELATION = 0.8
_LARGEST_DIFFUSED_KERNEL = 64


@dataclass(frozen=True)
class Style:
    """One way to quantize a layer."""

    method: str
    corrected: bool = False  # the bias makes up for the rounding of the weights
    smoothing: float = 0  # from 0 to 1: how much of the spread between input channels moves into the weights
    thrifty: bool = False  # it smooths only where a neighbour takes over most of the arithmetic
    at_run_time: bool = False  # a product takes its scale from each call's input

    def __str__(self) -> str:
        extras = {
            "bias correction": self.corrected,
            f"{'thrifty ' * self.thrifty}smoothing {self.smoothing}": self.smoothing,
            "scales at run time": self.at_run_time,
        }
        return ", ".join([self.method, *(name for name, is_used in extras.items() if is_used)])


class Quantizer:
    def __init__(
        self,
        layers: list[Layer],
        statistics: Statistics,
        number_format: NumberFormat,
        percentile: float,
        kernels: Kernels,
    ) -> None:
        self.kernels = kernels
        self._distributions = statistics.distributions
        self._format = number_format
        self._percentile = percentile
        self._clips: dict[tuple[str, str], float] = {}
        self._smoother = Smoother(layers, statistics, kernels.zero_points)

    def quantize(self, layer: Layer, style: Style) -> LayerScheme:
        distribution = self._distributions[input_key(layer)]
        original = layer.grouped(layer.read_weight())
        smoothing = self._smoother.for_input(layer, style.smoothing, style.thrifty)
        offset, multiplier, low, peak = smoothing or (None, None, 0, 0)
        weight = original if multiplier is None else original / _by_input(layer, multiplier)

        axes = (2, 3) if layer.weight_axis is not None else None
        if limit := self.kernels.pair_limit if is_paired(layer) else None:
            scale = paired_scale(weight, self._format, limit)
        else:
            scale = self._format.scale_for(magnitude(weight, axes))
        steps = self._rounded(layer, weight / scale, diffuse=style.corrected)
        if limit:
            limit_pairs(steps, limit)

        correction = None
        if style.corrected or offset is not None:
            mean = distribution.mean if style.corrected else np.zeros_like(distribution.low)
            seen = (mean + (0 if offset is None else offset)) * (1 if multiplier is None else multiplier)
            correction = _response(layer, original, mean) - _response(layer, steps, seen) * scale.reshape(-1)
        input_scale, input_zero = self._encoding(low, peak)
        numbers = LayerScheme(
            input_scale=input_scale,
            input_zero=input_zero,
            weight=np.asarray(layer.ungrouped(steps), self._format.dtype.numpy(), order="C"),
            weight_scale=scale.reshape(-1 if axes else ()),
            offset=offset,
            multiplier=multiplier,
            correction=correction,
        )
        numbers = self.clipped(layer, numbers, style.method)
        if style.at_run_time and layer.is_plain_product:
            numbers = replace(numbers, input_scale=None, input_zero=None)
        if not style.smoothing:
            return numbers
        _, multiplier, _, peak = self._smoother.for_skip(layer, style.smoothing) or (None, None, 0, 0)
        skip_scale = None if multiplier is None else self._format.scale_for(peak)
        return replace(numbers, skip_scale=skip_scale, skip_multiplier=multiplier)

    def clipped(self, layer: Layer, numbers: LayerScheme, method: str) -> LayerScheme:
        """The same weights, with activations scaled by another method. A smoothed input is not clipped."""
        if numbers.multiplier is None and numbers.input_scale is not None:
            seen, clip = self._distributions[input_key(layer)], self._clip(input_key(layer), method)
            low, high = coarsened(np.array([seen.low.min(), seen.high.max()])).clip(-clip, clip).tolist()
            scale, zero = self._encoding(low, high if self.kernels.zero_points else clip)
            numbers = replace(numbers, input_scale=scale, input_zero=zero)
        skip = skip_key(layer)
        return replace(numbers, skip_scale=self._format.scale_for(self._clip(skip, method)) if skip else None)

    def _encoding(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray | None]:
        if self.kernels.zero_points:
            return self._format.spanning(low, high)
        return self._format.scale_for(high), None

    def _clip(self, key: str, method: str) -> float:
        if (key, method) not in self._clips:
            counts = self._distributions[key].counts
            self._clips[key, method] = clip_value(counts, method, self._percentile, self._format)
        return self._clips[key, method]

    def _rounded(self, layer: Layer, scaled: np.ndarray, diffuse: bool) -> np.ndarray:
        """With `diffuse`, a kernel's taps make up for each other's errors, as they see similar input."""
        if not diffuse or layer.op != "Conv" or not 1 < scaled.shape[-1] <= _LARGEST_DIFFUSED_KERNEL:
            return self._format.snap(scaled)
        distances = (np.abs(np.subtract.outer(range(size), range(size))) for size in layer.weight_shape[2:])
        correlation = np.ones((1, 1))
        for distance in distances:
            correlation = np.kron(correlation, _NEIGHBOUR_CORRELATION**distance).astype(np.float64)
        factor = np.linalg.cholesky(np.linalg.inv(correlation)).T
        taps = np.ascontiguousarray(np.moveaxis(scaled, -1, 0))
        for position, tap in enumerate(taps):
            steps = self._format.snap(tap.copy())
            error, tap[...] = tap - steps, steps
            shares = factor[position] / factor[position, position]
            for later in np.flatnonzero(np.abs(shares) > 1e-6)[1:]:
                taps[later] -= np.float32(shares[later]) * error
        return np.moveaxis(taps, 0, -1)


def _by_input(layer: Layer, vector: np.ndarray) -> np.ndarray:
    return vector.reshape(layer.groups, 1, -1, 1)


def _response(layer: Layer, weight: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The mean of each output channel, for an input that is `x` everywhere."""
    attributes = layer.node.attributes
    strides = attributes.get_ints("strides", ()) if layer.op == "ConvTranspose" else ()
    summed = weight[..., 0] if weight.shape[-1] == 1 else np.einsum("goik->goi", weight)
    response = np.einsum("goi,gi->go", summed, x.reshape(layer.groups, -1))
    return response.ravel() * np.float32(attributes.get_float("alpha", 1.0) / math.prod(strides))
