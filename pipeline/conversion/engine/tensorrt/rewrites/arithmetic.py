"""Operators that the parser takes only in some types or spellings."""

import string

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.formulas import Formula, Rule, write_out
from pipeline.conversion.graph.queries import operand

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


def spell_out_arithmetic(model: ir.Model) -> int:
    return sum(write_out(model, rule, *op_types) for op_types, rule in _RULES.items())


def _attributes(node: ir.Node) -> dict[str, object]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _any_or_all(op: Formula, node: ir.Node) -> ir.Value | None:
    if operand(node).dtype != ir.DataType.BOOL:
        return None
    numbers = op.cast(operand(node), ir.DataType.INT32)
    return op.Greater(getattr(op, node.op_type)(numbers, *node.inputs[1:], **_attributes(node)), np.int32(0))


def _integer_relu(op: Formula, node: ir.Node) -> ir.Value | None:
    x = operand(node)
    return op.Max(x, np.zeros((), x.dtype.numpy())) if x.dtype and x.dtype in _INTEGERS else None


def _narrow_celu(op: Formula, node: ir.Node) -> ir.Value | None:
    x = operand(node)
    if x.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return None
    return op.cast(op.Celu(op.cast(x, ir.DataType.FLOAT), **_attributes(node)), x.dtype)


def _integer_product(op: Formula, node: ir.Node) -> ir.Value | None:
    left, right = operand(node), operand(node, 1)
    if left.dtype not in _INTEGERS or not left.shape or not right.shape:
        return None
    if len(right.shape) == 1:
        return op.ReduceSum(op.Mul(left, right), [-1], keepdims=0)
    columns = op.Unsqueeze(right, [-3]) if len(left.shape) > 1 else right
    return op.ReduceSum(op.Mul(op.Unsqueeze(left, [-1]), columns), [-2], keepdims=0)


def _small_letters(op: Formula, node: ir.Node) -> ir.Value | None:
    equation = node.attributes.get_string("equation", "")
    letters = sorted(set(filter(str.isalpha, equation)))  # an implicit output is in this order
    if equation == equation.lower() or len(letters) > len(string.ascii_lowercase):
        return None
    renamed = {ord(old): new for old, new in zip(letters, string.ascii_lowercase, strict=False)}
    return op.Einsum(*node.inputs, equation=equation.translate(renamed))


def _bitwise(op: Formula, node: ir.Node) -> ir.Value | None:
    dtype = operand(node).dtype
    if dtype is None or dtype not in _INTEGERS:
        return None
    number = dtype.numpy().type
    if node.op_type == "BitwiseNot":
        return op.Sub(number(-1), operand(node))
    # Sixteen bits at a time, since a sum of integers may be taken in floats.
    zero, two, lowest = number(0), number(2), number(dtype.min)
    signs = [op.Less(value, zero) for value in node.inputs]
    rests = [
        op.Unsqueeze(op.Sub(value, op.Where(sign, lowest, zero)), [-1])
        for value, sign in zip(node.inputs, signs, strict=True)
    ]
    both = op.Where(op.And(*signs), lowest, zero)
    for first in range(0, dtype.bitwidth, 16):
        powers = (2 ** np.arange(first, min(first + 16, dtype.bitwidth - 1))).astype(number)
        bits = op.Mul(*(op.Mod(op.Div(rest, powers), two) for rest in rests))
        part = op.ReduceSum(op.Mul(bits, powers // powers[0]), [-1], keepdims=0)
        both = op.Add(both, op.Mul(part, powers[0]))
    if node.op_type == "BitwiseAnd":
        return both
    left, right = (op.Sub(value, both) for value in node.inputs)
    return op.Add(left, right if node.op_type == "BitwiseXor" else operand(node, 1))


_RULES: dict[tuple[str, ...], Rule] = {
    ("ReduceMax", "ReduceMin"): _any_or_all,
    ("Relu",): _integer_relu,
    ("Celu",): _narrow_celu,
    ("MatMul",): _integer_product,
    ("Einsum",): _small_letters,
    ("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"): _bitwise,
}
