"""Splits and scatters in the forms that every backend computes rightly."""

import math

import onnx_ir as ir

from pipeline.conversion.graph.formulas import Formula, write_out
from pipeline.conversion.graph.queries import constant, input_of, operand, producer


def slice_splits(model: ir.Model) -> int:
    """`split` and `chunk` at dynamic sizes are exported as a sequence. Folding resolves the others."""
    return write_out(model, _piece, "SequenceAt")


def _piece(op: Formula, node: ir.Node) -> ir.Value | None:
    split, position = producer(node.inputs[0], "SplitToSequence"), constant(node.inputs[1])
    if split is None or position is None:
        return None
    whole, sizes, index = operand(split), input_of(split, 1), int(position.item())
    axis = split.attributes.get_int("axis", 0)
    if sizes is None and not split.attributes.get_int("keepdims", 1):
        return op.Gather(whole, index, axis=axis)
    known = constant(sizes)
    if known is not None and (known.ndim or (whole.shape is not None and whole.shape.is_static(axis))):
        return None
    if sizes is not None and known is None and sizes.shape is None:
        return None
    if sizes is not None and known is None and sizes.shape:
        sizes = op.cast(sizes, ir.DataType.INT64)
        start = op.ReduceSum(op.Slice(op.Concat([0], sizes, axis=0), [0], [index + (index >= 0)], [0]))
        return op.Slice(whole, start, op.Add(start, op.Gather(sizes, [index])), [axis])
    step = [1] if sizes is None else op.Reshape(op.cast(sizes, ir.DataType.INT64), [1])
    pieces = op.Add(op.Div(op.Sub(op.size(whole, axis), 1), step), 1)
    start = op.Mul(step, op.Add(pieces, index) if index < 0 else index)
    return op.Slice(whole, start, op.Add(start, step), [axis])


def serialize_scatters(model: ir.Model) -> int:
    """ONNX Runtime's threads race in a ScatterND that reduces, and lose updates to a repeated index."""
    return write_out(model, _by_elements, "ScatterND")


def _by_elements(op: Formula, node: ir.Node) -> ir.Value | None:
    data, indices, updates = (operand(node, index) for index in range(3))
    reduction = node.attributes.get_string("reduction", "none")
    if reduction == "none" or not indices.shape or not isinstance(depth := indices.shape[-1], int):
        return None
    each = op.Flatten(updates, axis=len(indices.shape) - 1)
    indices, keys = op.cast(indices, ir.DataType.INT64), None
    for axis in range(depth):
        size, index = op.size(data, axis), op.Gather(indices, axis, axis=-1)
        index = op.Where(op.Less(index, 0), op.Add(index, size), index)
        keys = index if keys is None else op.Add(op.Mul(keys, size), index)
    table = op.Flatten(data, axis=depth)
    spread = op.Expand(op.Reshape(keys, [-1, 1]), op.Shape(each))
    if data.shape is not None and all(isinstance(size, int) for size in data.shape[depth:]):
        width = math.prod(ir.Shape(data.shape[depth:]).numpy())  # shows that whole rows move
        table.shape, spread.shape = ir.Shape([None, width]), ir.Shape([None, width])
    result = op.ScatterElements(table, spread, each, reduction=reduction)
    return op.Reshape(result, op.Shape(data), allowzero=1)
