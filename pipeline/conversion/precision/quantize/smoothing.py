"""Evening out the channels of a layer's input, so that a few outliers do not set the step for all."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.queries import operand, producer
from pipeline.conversion.precision.calibrate.statistics import Distribution, Statistics, input_key
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.quantize.formats import FP16, coarsened, magnitude
from pipeline.conversion.precision.quantize.streams import Stream, find_streams

# Outside a stream it costs a multiplication at run time, so it has to cut the rounding noise to this much.
_WORTHWHILE_NOISE = 0.5
_NOISE_WORTH_AN_OFFSET = 0.2  # centring gains more than 4 only where a channel lies away from zero
# From this many values on, the extremes of a channel are seldom passed on other data.
_AMPLE_VALUES = 4096
_MILD_SPREAD = 8  # of the loudest channel over the median one
_ROOM_BELOW = 1.25  # where a zero point lets the range end short of the negative peak
_ALIKE_PIXELS = 16  # neighbours in a feature map say about as much as one value


class Smoothing(NamedTuple):
    offset: np.ndarray | None
    multiplier: np.ndarray
    low: float  # the least value of the smoothed tensor to allow for
    peak: float  # and its largest magnitude


class Smoother:
    """`strength` runs from 0 to 1: how much of the spread between channels moves into the weights."""

    def __init__(self, layers: Sequence[Layer], statistics: Statistics, has_zero_points: bool) -> None:
        self._has_zero_points = has_zero_points
        self._distributions = statistics.distributions
        self._streams = find_streams(find_layers(layers[0].node.graph or ()))
        # Layers that read one tensor, or one stream, smooth it alike.
        self._readers: dict[Stream | str, list[Layer]] = {}
        for layer in layers:
            self._readers.setdefault(self._source(layer), []).append(layer)
        self._weights: dict[Stream | str, np.ndarray] = {}

    def for_input(self, layer: Layer, strength: float, thrifty: bool = False) -> Smoothing | None:
        source, seen = self._source(layer), self._distributions[input_key(layer)]
        if not strength:
            return None
        if isinstance(source, Stream):
            return self._in_stream(source, seen, strength)
        follows_a_norm = producer(layer.input, "LayerNormalization") is not None
        if _are_pooled_detections(layer.input) or (thrifty and not follows_a_norm):
            return None
        if self._has_zero_points and _is_attended(layer.input) and _spread(seen) < _MILD_SPREAD:
            return None
        weights = self._weight_sizes(source)
        best, noise = self._tried(seen, None, weights, strength)
        if not layer.is_convolution:  # which pads with zeros, so that its input cannot be moved
            middle = (coarsened(seen.low) + coarsened(seen.high)) / 2
            centred, centred_noise = self._tried(seen, _storable(-middle), weights, strength)
            # A zero point does most of what an offset does, and needs no addition at run time.
            is_dear = self._has_zero_points and not follows_a_norm
            if not is_dear or centred_noise < _NOISE_WORTH_AN_OFFSET * noise:
                best, noise = centred, centred_noise
        return best if noise < _WORTHWHILE_NOISE else None

    def for_skip(self, layer: Layer, strength: float) -> Smoothing | None:
        """That of a layer which reads the same tensor. Any other skip input is better left in float."""
        residual = layer.residual()
        stream = self._streams.get(skip := operand(*residual)) if residual else None
        readers = (reader for reader in self._readers.get(stream or "", ()) if reader.input is skip)
        return next((self.for_input(reader, strength) for reader in readers), None)

    def _tried(
        self, seen: Distribution, offset: np.ndarray | None, weights: np.ndarray, strength: float
    ) -> tuple[Smoothing | None, float]:
        """With the rounding noise that it leaves, as a share of that without smoothing."""
        reach = _reach(seen, offset)
        if not reach.any() or not weights.any():
            return None, math.inf
        multiplier = _multiplier(reach, weights, strength)
        peak = float((_with_floor(reach) * multiplier).max())
        smoothing = _smoothing(seen, offset, multiplier, peak * _headroom(seen))
        before, after = float(_reach(seen).max()), peak
        if self._has_zero_points:
            before = float(coarsened(max(seen.high.max(), 0)) - coarsened(min(seen.low.min(), 0)))
            after = peak - max(min(smoothing.low, 0), -peak)
        return smoothing, float(np.sum((after * weights / multiplier) ** 2) / np.sum((before * weights) ** 2))

    def _in_stream(self, stream: Stream, distribution: Distribution, strength: float) -> Smoothing | None:
        reach = reduce(np.maximum, (_reach(self._distributions[input_key(r)]) for r in self._readers[stream]))
        weights = self._weight_sizes(stream)
        if not reach.any() or not weights.any():
            return None
        multiplier = _multiplier(_with_floor(reach, 1), weights, strength)
        peak = float((_with_floor(_reach(distribution), 1) * multiplier).max())
        return _smoothing(distribution, None, multiplier, peak * _headroom(distribution, _ALIKE_PIXELS))

    def _source(self, layer: Layer) -> Stream | str:
        stream = self._streams.get(layer.input)
        return stream if stream and layer.op == "Conv" else input_key(layer)

    def _weight_sizes(self, source: Stream | str) -> np.ndarray:
        """The largest weight that meets each input channel."""
        if source not in self._weights:
            views = (layer.grouped(layer.read_weight()) for layer in self._readers[source])
            sizes = reduce(np.maximum, (magnitude(view, (1, 3)).ravel() for view in views))
            self._weights[source] = np.maximum(sizes, sizes.max() / 256)
        return self._weights[source]


def _smoothing(
    seen: Distribution, offset: np.ndarray | None, multiplier: np.ndarray, peak: float
) -> Smoothing:
    lows = (coarsened(seen.low) + (0 if offset is None else offset)) * multiplier
    return Smoothing(offset, multiplier, max(_ROOM_BELOW * float(lows.min()), -peak), peak)


def _spread(seen: Distribution) -> float:
    reach = _reach(seen)
    return float(reach.max() / (np.median(reach) or np.finfo(np.float32).tiny))


def _is_attended(value: ir.Value) -> bool:
    """The result of attention is an average, whose outliers seldom repay a multiplication."""
    while node := producer(value, "Reshape", "Transpose", "Mul"):
        value = operand(node)
    product = producer(value, "MatMul")
    return bool(product and producer(product.inputs[0], "Softmax"))


def _are_pooled_detections(value: ir.Value) -> bool:
    """Such as a classifier's features. Each is loud only for its own class, which the samples may lack."""
    while node := producer(value, "Flatten", "Reshape", "Squeeze"):
        value = operand(node)
    pool = producer(value, "GlobalAveragePool", "ReduceMean")
    return bool(pool and producer(pool.inputs[0], "Relu"))


def _reach(distribution: Distribution, offset: np.ndarray | None = None) -> np.ndarray:
    shift = 0 if offset is None else offset
    return np.maximum(coarsened(distribution.high) + shift, -coarsened(distribution.low) - shift)


def _headroom(distribution: Distribution, alike: int = 1) -> float:
    """Every channel is stretched to the clip. The search cannot see what that costs: its samples set it."""
    values = round(distribution.counts.sum() / distribution.low.size / alike)
    return max(math.log(_AMPLE_VALUES) / math.log(max(values, 8)), 1)


def _with_floor(reach: np.ndarray, share: float = 1 / 8) -> np.ndarray:
    """A channel that calibration saw nearly silent may yet speak, at this share of the median.

    After a ReLU it speaks as loudly as any: such a channel detects something rare.
    """
    return np.maximum(reach, np.median(reach[reach > 0]) * share) if reach.any() else reach


def _multiplier(reach: np.ndarray, weights: np.ndarray, strength: float) -> np.ndarray:
    """Scaled to leave the tensor's peak as it is, and so whether it fits fp16."""
    reach = _with_floor(reach)
    multiplier = weights ** (1 - strength) / reach**strength
    return _storable(np.clip(multiplier * reach.max() / (reach * multiplier).max(), 2**-10, 2**10))


def _storable(values: np.ndarray) -> np.ndarray:
    """Exact in fp16, where they fit it."""
    fits = np.abs(values).max() <= FP16.max
    return (values.astype(np.float16) if fits else values).astype(np.float32)
