"""The Fourier transform, which TensorRT lacks."""

import math

import onnx_ir as ir

from pipeline.conversion.graph.formulas import Formula, write_out
from pipeline.conversion.graph.queries import constant, input_of, operand

_FLOAT = ir.DataType.FLOAT
_AXIS_IS_AN_INPUT = 20  # from this opset on


def transform_by_products(model: ir.Model) -> int:
    """A DFT is a product with matrices of cosines and sines, which grow with the square of its length."""
    default_axis = -2 if model.opset_imports[""] >= _AXIS_IS_AN_INPUT else 1
    return write_out(model, lambda op, node: _transform(op, node, default_axis), "DFT")


def _transform(op: Formula, node: ir.Node, default_axis: int) -> ir.Value | None:
    signal, given, attributes = operand(node), input_of(node, 2), node.attributes
    stated = constant(given)
    if not signal.shape or signal.shape[-1] not in (1, 2) or (given and stated is None):
        return None
    rank = len(signal.shape)
    axis = (attributes.get_int("axis", default_axis) if stated is None else int(stated.item())) % rank
    inverse, onesided = attributes.get_int("inverse", 0), attributes.get_int("onesided", 0)
    size, to_real = op.size(signal, axis), inverse and onesided
    length = op.Mul(op.Sub(size, 1), 2) if to_real else size
    if asked := input_of(node, 1):
        length = op.Squeeze(op.Reshape(op.cast(asked, ir.DataType.INT64), [1]), [0])
    half = op.Add(op.Div(length, 2), 1)
    rows = op.Unsqueeze(op.Range(0, size, 1), [1])
    turns = op.Mod(op.Mul(rows, op.Range(0, half if onesided and not inverse else length, 1)), length)
    step = op.Div(math.tau if inverse else -math.tau, op.cast(length, _FLOAT))
    angles = op.Mul(op.cast(turns, _FLOAT), step)
    weights = op.cast(op.Less(rows, half if to_real else length), _FLOAT)
    if to_real:  # each frequency but the first and the middle one stands for its mirror image too
        weights = op.Mul(weights, op.Where(op.Equal(op.Mod(op.Mul(rows, 2), length), 0), 1.0, 2.0))
    if inverse:
        weights = op.Div(weights, op.cast(length, _FLOAT))
    cosines, sines = op.Mul(op.Cos(angles), weights), op.Mul(op.Sin(angles), weights)

    swap = list(range(rank - 1))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    wide = op.cast(signal, _FLOAT)
    part = op.Transpose(op.Gather(wide, 0, axis=-1), perm=swap)
    real, imaginary = op.MatMul(part, cosines), op.MatMul(part, sines)
    if signal.shape[-1] == 2:
        part = op.Transpose(op.Gather(wide, 1, axis=-1), perm=swap)
        real, imaginary = op.Sub(real, op.MatMul(part, sines)), op.Add(imaginary, op.MatMul(part, cosines))
    parts = [real] if to_real else [real, imaginary]
    result = op.Concat(*(op.Unsqueeze(op.Transpose(each, perm=swap), [-1]) for each in parts), axis=-1)
    return op.cast(result, signal.dtype)
