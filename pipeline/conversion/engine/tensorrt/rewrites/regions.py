"""RoiAlign, which TensorRT-RTX lacks."""

import itertools
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.formulas import Formula, write_out
from pipeline.conversion.graph.queries import nodes_of, operand

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64
# Without a sampling ratio, a bin's samples are over half a pixel apart, so no more than these touch a pixel.
_SAMPLES_NEAR_A_PIXEL = 6


class _Axis(NamedTuple):
    pixels: ir.Value  # how many the image has
    starts: ir.Value  # of each bin: [region, bin]
    length: ir.Value  # of a bin: [region, 1]
    bins: int


def spell_out_roi_align(model: ir.Model) -> int:
    """Left alone where only TensorRT itself could build the graph, since that has a kernel for it."""
    if any(nodes_of(model, "NonMaxSuppression", "NonZero")):
        return 0
    return write_out(model, _roi_align, "RoiAlign")


def _roi_align(op: Formula, node: ir.Node) -> ir.Value | None:
    if node.attributes.get_string("mode", "avg") != "avg":
        return None
    image, images = op.Transpose(op.cast(operand(node), _FLOAT), perm=[0, 2, 3, 1]), operand(node, 2)
    down, across = _axis(op, node, 2), _axis(op, node, 3)
    if ratio := node.attributes.get_int("sampling_ratio", 0):
        bins = _looked_up(op, image, images, down, across, ratio)
    else:
        bins = _multiplied(op, image, images, down, across)
    return op.cast(op.Transpose(bins, perm=[0, 3, 1, 2]), operand(node).dtype)


def _axis(op: Formula, node: ir.Node, axis: int) -> _Axis:
    attributes = node.attributes
    regions = op.Mul(op.cast(operand(node, 1), _FLOAT), float(attributes.get_float("spatial_scale", 1.0)))
    start, end = (op.Gather(regions, [column - axis], axis=1) for column in (3, 5))
    whole = op.Sub(end, start)
    if attributes.get_string("coordinate_transformation_mode", "half_pixel") == "half_pixel":
        start = op.Sub(start, 0.5)
    else:
        whole = op.Max(whole, 1.0)
    bins = attributes.get_int("output_height" if axis == 2 else "output_width", 1)
    length = op.Div(whole, float(bins))
    starts = op.Add(start, op.Mul(length, np.arange(bins, dtype=np.float32)))
    return _Axis(op.size(operand(node), axis), starts, length, bins)


def _on_image(op: Formula, at: ir.Value, axis: _Axis) -> tuple[ir.Value, ir.Value]:
    """The nearest place on the image, and 0 for a sample that is too far outside it to count, or else 1."""
    extent = op.cast(axis.pixels, _FLOAT)
    counts = op.And(op.GreaterOrEqual(at, -1.0), op.LessOrEqual(at, extent))
    return op.Min(op.Relu(at), op.Sub(extent, 1.0)), op.cast(counts, _FLOAT)


def _looked_up(
    op: Formula, image: ir.Value, images: ir.Value, down: _Axis, across: _Axis, ratio: int
) -> ir.Value:
    def taps(axis: _Axis, others: int) -> list[tuple[ir.Value, ir.Value]]:
        found = []
        for sample in range(ratio):
            at = op.Unsqueeze(op.Add(axis.starts, op.Mul(axis.length, (sample + 0.5) / ratio)), [others])
            at, counts = _on_image(op, at, axis)
            low, share = op.Floor(at), op.Div(counts, float(ratio))
            beyond = op.Mul(op.Sub(at, low), share)
            found += [(low, op.Sub(share, beyond)), (op.Ceil(at), beyond)]
        return [(op.cast(pixel, _INT), weight) for pixel, weight in found]

    table, firsts = op.Flatten(image, axis=3), op.Unsqueeze(op.Mul(images, down.pixels), [1, 2])
    rows = [(op.Mul(op.Add(row, firsts), across.pixels), weight) for row, weight in taps(down, 2)]
    terms = (
        op.Mul(op.Gather(table, op.Add(row, column)), op.Unsqueeze(op.Mul(tall, wide), [3]))
        for (row, tall), (column, wide) in itertools.product(rows, taps(across, 1))
    )
    return reduce(op.Add, terms)


def _multiplied(op: Formula, image: ir.Value, images: ir.Value, down: _Axis, across: _Axis) -> ir.Value:
    """The number of samples depends on the region, so each pixel gets a weight in each bin."""
    is_own = op.Equal(op.Unsqueeze(images, [1, 2, 3]), op.Unsqueeze(op.Range(0, op.size(image, 0), 1), [1]))
    rows = op.Mul(op.Unsqueeze(_weights(op, down), [2]), op.cast(is_own, _FLOAT))
    bands = op.MatMul(op.Flatten(rows, axis=2), op.Flatten(image, axis=2))
    bands = op.Reshape(bands, op.shape(-1, down.bins, across.pixels, op.size(image, 3)))
    return op.MatMul(op.Unsqueeze(_weights(op, across), [1]), bands)


def _weights(op: Formula, axis: _Axis) -> ir.Value:
    """[region, bin, pixel]"""
    starts, length = op.Unsqueeze(axis.starts, [2, 3]), op.Unsqueeze(axis.length, [2, 3])
    pixel, samples = op.Unsqueeze(op.count(axis.pixels), [1]), op.Ceil(length)
    step = op.Div(length, op.Max(samples, 1.0))
    first = op.Floor(op.Sub(op.Div(op.Sub(op.Sub(pixel, 1.0), starts), op.Max(step, 0.5)), 0.5))
    sample = op.Add(
        op.Relu(op.Min(first, op.Sub(samples, 1.0))), np.arange(_SAMPLES_NEAR_A_PIXEL, dtype=np.float32)
    )
    at, counts = _on_image(op, op.Add(starts, op.Mul(op.Add(sample, 0.5), step)), axis)
    share = op.Div(op.Mul(counts, op.cast(op.Less(sample, samples), _FLOAT)), op.Max(samples, 1.0))
    return op.ReduceSum(op.Mul(op.Relu(op.Sub(1.0, op.Abs(op.Sub(at, pixel)))), share), [3], keepdims=0)
