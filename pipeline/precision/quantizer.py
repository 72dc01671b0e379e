"""The numbers of a quantized layer, from its weights and the statistics of its input."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pipeline.precision.clipping import clip_value
from pipeline.precision.formats import Format
from pipeline.precision.layers import find_layers
from pipeline.precision.placement import reasons_to_stay_float
from pipeline.precision.scheme import LayerScheme, Scheme
from pipeline.precision.statistics import Statistics, input_key, skip_key


def plain_scheme(
    model: ir.Model,
    statistics: Statistics,
    number_format: Format,
    method: str,
    percentile: float,
    keep_float: Collection[str],
) -> Scheme:
    def scale(key: str) -> np.ndarray:
        counts = statistics.distributions[key].counts
        return number_format.scale_for(clip_value(counts, method, percentile, number_format))

    layers = find_layers(model.graph)
    scheme = Scheme(number_format, reasons=reasons_to_stay_float(layers, statistics.ranges, keep_float))
    for layer in layers:
        if layer.name not in scheme.reasons:
            weight = layer.read_weight()
            others = tuple(axis for axis in range(weight.ndim) if axis != layer.weight_axis)
            weight_scale = number_format.scale_for(np.abs(weight).max(others, keepdims=True))
            stored = number_format.snap(weight / weight_scale).astype(number_format.dtype.numpy())
            skip = skip_key(layer)
            scheme.layers[layer.name] = LayerScheme(
                scale(input_key(layer)), stored, weight_scale.squeeze(others), scale(skip) if skip else None
            )
    return scheme
