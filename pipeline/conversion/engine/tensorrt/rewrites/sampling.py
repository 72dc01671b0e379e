"""Operators that read an image between its pixels."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of, listed_dims
from pipeline.conversion.graph.formulas import Formula, write_out
from pipeline.conversion.graph.queries import constant, input_of, operand

_FLOAT = ir.DataType.FLOAT
_MAPPINGS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def resize_by_products(model: ir.Model) -> int:
    """An antialiased Resize is a product with one matrix of weights for each axis."""
    return write_out(model, _resize, "Resize")


def _resize(op: Formula, node: ir.Node) -> ir.Value | None:
    image, attributes = operand(node), node.attributes
    if (
        not attributes.get_int("antialias", 0)
        or attributes.get_string("mode", "nearest") == "nearest"
        or attributes.get_string("coordinate_transformation_mode", "half_pixel") not in _MAPPINGS
        or attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"
        or not (before := dims_of(image))
        or not (image.dtype and image.dtype.is_floating_point())
    ):
        return None
    rank, scales, sizes = len(before), input_of(node, 2), input_of(node, 3)
    axes = [axis % rank for axis in attributes.get_ints("axes") or range(rank)]
    factors = None if sizes else constant(scales)
    if sizes is None and factors is None:
        return None
    asked, after = sizes and listed_dims(sizes), dims_of(node.outputs[0])
    result = None
    for position, axis in enumerate(axes):
        size = op.size(image, axis)
        if factors is not None:
            if (scale := float(factors[position])) == 1:
                continue
            new = op.cast(op.Floor(op.Mul(op.cast(size, _FLOAT), scale)), ir.DataType.INT64)
            weights = _weights(op, node, size, new, scale)
        elif before[axis] in (asked and asked[position], after and after[axis]):
            continue
        else:
            new = op.Gather(sizes, position)
            weights = _weights(op, node, size, new, op.Div(op.cast(new, _FLOAT), op.cast(size, _FLOAT)))
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        product = op.MatMul(op.Transpose(result or image, perm=swap), op.cast(weights, image.dtype))
        result = op.Transpose(product, perm=swap)
    return result or op.Identity(image)


def _weights(op: Formula, node: ir.Node, size: ir.Value, new: ir.Value, scale: ir.Value | float) -> ir.Value:
    """[size, new]: the share of each pixel in each new one."""
    mapping = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    length = op.cast(size, _FLOAT)
    if mapping == "align_corners":
        step = op.Div(op.Sub(length, 1.0), op.Max(op.Sub(op.cast(new, _FLOAT), 1.0), 1.0))
        centres = op.Mul(op.count(new), step)
    elif mapping == "asymmetric":
        centres = op.Div(op.count(new), scale)
    else:
        centres = op.Sub(op.Div(op.Add(op.count(new), 0.5), scale), 0.5)
        if mapping == "pytorch_half_pixel":
            centres = op.Mul(centres, op.cast(op.Greater(new, 1), _FLOAT))

    def at(pixels: ir.Value) -> ir.Value:
        far = op.Abs(op.Mul(op.Sub(op.Unsqueeze(pixels, [1]), centres), op.Min(scale, 1.0)))
        if node.attributes.get_string("mode") == "linear":
            return op.Relu(op.Sub(1.0, far))
        a, square = float(node.attributes.get_float("cubic_coeff_a", -0.75)), op.Mul(far, far)
        inner = op.Add(op.Mul(op.Sub(op.Mul(far, a + 2), a + 3), square), 1.0)
        rest = op.Relu(op.Sub(2.0, far))
        return op.Where(op.Less(far, 1.0), inner, op.Mul(op.Mul(op.Sub(far, 1.0), a), op.Mul(rest, rest)))

    weights = at(op.count(size))
    if not node.attributes.get_int("exclude_outside", 0):  # what lies beyond an edge repeats that edge
        beyond, pixels = op.count(op.Add(op.Mul(size, 2), 2)), op.Unsqueeze(op.Range(0, size, 1), [1])
        for edge, outside in ((0, op.Sub(-1.0, beyond)), (op.Sub(size, 1), op.Add(length, beyond))):
            weights = op.Add(weights, op.Where(op.Equal(pixels, edge), op.ReduceSum(at(outside), [0]), 0.0))
    return op.Div(weights, op.ReduceSum(weights, [0]))


def sample_deformed_convolutions(model: ir.Model) -> int:
    """A DeformConv is a GridSample for each tap of the kernel, and then a 1x1 convolution."""
    return write_out(model, _deformed, "DeformConv")


def _deformed(op: Formula, node: ir.Node) -> ir.Value | None:
    image, weight, offsets = (operand(node, index) for index in range(3))
    if weight.shape is None or len(weight.shape) != 4 or not weight.shape.is_static():
        return None
    attributes, (filters, depth, *kernel) = node.attributes, weight.shape.numpy()
    groups, parts = attributes.get_int("group", 1), attributes.get_int("offset_group", 1)
    taps, channels = kernel[0] * kernel[1], depth * groups
    height, width = op.size(offsets, 2), op.size(offsets, 3)
    moves = op.Reshape(op.cast(offsets, _FLOAT), op.shape(-1, taps, 2, height, width))
    coordinates = []
    for axis, size in ((1, width), (0, height)):  # a grid has x first
        stride, dilation = (attributes.get_ints(name, (1, 1))[axis] for name in ("strides", "dilations"))
        tap = (
            np.indices(kernel)[axis].reshape(-1, 1, 1) * dilation - attributes.get_ints("pads", (0, 0))[axis]
        )
        start = op.Reshape(op.Mul(op.count(size), float(stride)), [-1] if axis else [-1, 1])
        pixel = op.Add(op.Gather(moves, axis, axis=2), op.Add(start, tap.astype(np.float32)))
        share = op.Div(op.Add(op.Mul(pixel, 2.0), 1.0), op.cast(op.size(image, 2 + axis), _FLOAT))
        coordinates.append(op.Unsqueeze(op.Sub(share, 1.0), [-1]))
    grid = op.Reshape(op.Concat(*coordinates, axis=-1), op.shape(-1, op.Mul(height, taps), width, 2))
    by_part = op.Reshape(op.cast(image, _FLOAT), [-1, channels // parts, 0, 0])
    samples = op.cast(op.GridSample(by_part, grid), image.dtype)
    if mask := input_of(node, 4):
        samples = op.Mul(samples, op.Reshape(mask, op.shape(-1, 1, op.Mul(height, taps), width)))
    columns = op.Reshape(samples, op.shape(-1, channels * taps, height, width))
    flat, stored = (filters, depth * taps, 1, 1), constant(weight)
    pointwise = op.Reshape(weight, list(flat)) if stored is None else stored.reshape(flat)
    return op.Conv(columns, pointwise, *filter(None, node.inputs[3:4]), group=groups, kernel_shape=[1, 1])


def spell_out_affine_grids(model: ir.Model) -> int:
    return write_out(model, _affine_grid, "AffineGrid")


def _affine_grid(op: Formula, node: ir.Node) -> ir.Value | None:
    theta, sizes = operand(node), operand(node, 1)
    if not sizes.shape or not isinstance(listed := sizes.shape[0], int):
        return None
    rank = listed - 2
    matrix = op.Reshape(op.cast(theta, _FLOAT), [-1, *[1] * rank, rank, rank + 1])
    grid = op.Gather(matrix, rank, axis=-1)
    for column in range(rank):  # the first is for the last axis
        size = op.Gather(sizes, listed - 1 - column)
        gaps = op.Sub(op.cast(size, _FLOAT), 1.0)
        span = op.Max(gaps, 1.0) if node.attributes.get_int("align_corners", 0) else op.Add(gaps, 1.0)
        steps = op.Reshape(op.Div(op.Sub(op.Mul(op.count(size), 2.0), gaps), span), [-1, *[1] * (column + 1)])
        grid = op.Add(grid, op.Mul(steps, op.Gather(matrix, column, axis=-1)))
    return op.cast(grid, theta.dtype)
