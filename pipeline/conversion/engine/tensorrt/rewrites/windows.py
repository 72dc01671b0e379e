"""Operators that slide a window, in the forms that TensorRT lacks."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.formulas import Formula, write_out
from pipeline.conversion.graph.queries import constant, operand


def pool_by_slices(model: ir.Model) -> int:
    """A MaxPool that is dilated, or that says where each maximum was, takes one slice for each tap."""
    return write_out(model, _max_pool, "MaxPool")


def _geometry(node: ir.Node, rank: int) -> tuple[list[int], list[int], list[int]]:
    strides, dilations = (
        list(node.attributes.get_ints(name, [1] * rank)) for name in ("strides", "dilations")
    )
    return strides, dilations, list(node.attributes.get_ints("pads", [0] * 2 * rank))


def _max_pool(op: Formula, node: ir.Node) -> list[ir.Value] | None:
    image, attributes = operand(node), node.attributes
    kernel = np.array(attributes.get_ints("kernel_shape", ()))
    rank, has_indices = len(kernel), len(node.outputs) > 1
    strides, dilations, pads = _geometry(node, rank)
    if (
        not (has_indices or max(dilations) > 1)
        or attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID")
        or attributes.get_int("storage_order")
        or not (image.dtype and image.dtype.is_floating_point())
    ):
        return None
    sizes, reach = op.Shape(image, start=2), (kernel - 1) * dilations + 1
    room = op.Add(sizes, np.add(pads[:rank], pads[rank:]) - reach)
    if attributes.get_int("ceil_mode", 0):  # but no window starts in the padding at the end
        room = op.Min(op.Add(room, np.subtract(strides, 1)), op.Add(sizes, np.subtract(pads[:rank], 1)))
    span = op.Add(op.Mul(op.Div(room, strides), strides), 1)
    border = [0, 0, *pads[:rank], 0, 0, *np.add(pads[rank:], strides).tolist()]

    def taps(whole: ir.Value, fill: np.ndarray) -> list[ir.Value]:
        padded, axes = op.Pad(whole, border, fill), list(range(2, 2 + rank))
        starts = (np.multiply(tap, dilations) for tap in itertools.product(*map(range, kernel)))
        return [op.Slice(padded, start, op.Add(span, start), axes, strides) for start in starts]

    values = taps(image, np.array(-np.inf, image.dtype.numpy()))
    largest = op.Max(*values)
    if not has_indices:
        return [largest]
    places = taps(op.Reshape(op.Range(0, op.Size(image), 1), op.Shape(image)), np.array(-1))
    first = op.Max(*places)
    for value, place in zip(values[::-1], places[::-1], strict=True):
        first = op.Where(op.And(op.Equal(value, largest), op.GreaterOrEqual(place, 0)), place, first)
    return [largest, first]


def fold_by_convolution(model: ir.Model) -> int:
    """Col2Im, which is nn.Fold, is a transposed convolution whose kernels each have a single 1."""
    return write_out(model, _fold, "Col2Im")


def _fold(op: Formula, node: ir.Node) -> ir.Value | None:
    columns, sizes, block = operand(node), operand(node, 1), constant(node.inputs[2])
    if block is None or len(block) not in (2, 3) or columns.dtype is None:
        return None
    rank, taps = len(block), math.prod(block.tolist())
    strides, dilations, pads = _geometry(node, rank)
    reach = ((block - 1) * dilations + 1).tolist()
    kernels = np.zeros((taps, 1, *reach), columns.dtype.numpy())
    for index, tap in enumerate(np.ndindex(*block)):
        kernels[index, 0, *np.multiply(tap, dilations)] = 1
    blocks = op.Add(op.Div(op.Add(sizes, np.add(pads[:rank], pads[rank:]) - reach), strides), 1)
    planes = op.Reshape(columns, op.Concat([-1, taps], blocks, axis=0))
    summed = op.ConvTranspose(planes, kernels, strides=strides, kernel_shape=reach)
    whole = op.Pad(summed, [0] * (rank + 4) + strides)  # the last block may end before the image does
    cropped = op.Slice(whole, pads[:rank], op.Add(sizes, pads[:rank]), list(range(2, 2 + rank)))
    return op.Reshape(cropped, op.Concat(op.Shape(columns, end=1), [-1], sizes, axis=0))
