"""Which layers to quantize, before accuracy has a say."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from pipeline.conversion.graph.names import module_path
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer
from pipeline.core.precisions import Kernels

KEPT_BY_USER = "keep_float names it"
_LEAST_CHANNELS = 16
# Narrow layers are spared only while they are a small part of the work: the user did ask for 8 bits.
_NARROW_SHARE = 0.09


def is_kept_float(node: ir.Node, globs: Collection[str]) -> bool:
    """A glob that names a module also covers the modules inside it."""
    parts = (module_path(node) or node.name or "").split(".")
    paths = [".".join(parts[: end + 1]) for end in range(len(parts))]
    return any(fnmatchcase(path, glob) for glob in globs for path in paths)


def reasons_to_stay_float(
    layers: Sequence[Layer], ranges: Ranges, keep_float: Collection[str], kernels: Kernels
) -> dict[str, str]:
    reasons = {}
    for layer in layers:
        obstacle = None if kernels.run_time_scales and layer.is_stored_lstm else layer.obstacle()
        if reason := KEPT_BY_USER if is_kept_float(layer.node, keep_float) else obstacle:
            reasons[layer.name] = reason
        elif not work([layer], ranges):
            reasons[layer.name] = "no calibration sample reached it"
    candidates = [layer for layer in layers if layer.name not in reasons]
    allowance = _NARROW_SHARE * work(candidates, ranges)
    for layer in sorted(candidates, key=lambda layer: work([layer], ranges)):
        if (reason := _gains_nothing(layer, ranges, kernels)) and work([layer], ranges) <= allowance:
            allowance -= work([layer], ranges)
            reasons[layer.name] = reason
    return reasons


def why_none_can_be(precision: str, reasons: Collection[str], operators: str) -> str:
    """The rejection of a graph that would be all float."""
    why = "; ".join(sorted(set(reasons))) or f"it has no {operators} with weights"
    remedy = "Name fewer layers in `keep_float`, or use" if KEPT_BY_USER in reasons else "Use"
    return f"No layer can be {precision}: {why}. {remedy} a wider precision for this model."


def work(layers: Iterable[Layer], ranges: Ranges) -> float:
    """Their multiply-accumulates over all the samples."""
    return sum(ranges.multiply_accumulates.get(layer.name, 0) for layer in layers)


def share(part: Iterable[Layer], whole: Iterable[Layer], ranges: Ranges) -> float:
    total = work(whole, ranges)
    return work(part, ranges) / total if total else 0.0


def _gains_nothing(layer: Layer, ranges: Ranges, kernels: Kernels) -> str | None:
    """On a CPU, only a small head: a float convolution would break a chain of integer ones."""
    if layer.op == "LSTM" or (layer.is_convolution and not kernels.tensor_cores):
        return None
    inputs, outputs = layer.channels
    if min(inputs, outputs) < _LEAST_CHANNELS:
        return f"with under {_LEAST_CHANNELS} channels it gains nothing from 8 bits"
    is_one_row = not layer.is_convolution and work([layer], ranges) <= inputs * outputs * ranges.samples
    if is_one_row and kernels.tensor_cores:
        return "a matrix-vector product gains nothing from 8 bits"
    return None
