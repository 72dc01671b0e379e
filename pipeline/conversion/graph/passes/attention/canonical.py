"""Undoing the detours in the export of scaled_dot_product_attention, and of attention by einsum.

What is left is MatMul, scale, mask, Softmax and MatMul: the form that TensorRT's builder fuses.
"""

import re

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.dims import Dim, dims_of, reshape_target
from pipeline.conversion.graph.edit import bypass, insert_before
from pipeline.conversion.graph.queries import constant, nodes_of, operand, producer, scalar


def simplify_attention(model: ir.Model) -> int:
    transposes = sum(_transpose_in_one_step(node) for node in nodes_of(model, "Reshape"))
    products = sum(_einsum_as_matmul(node) for node in nodes_of(model, "Einsum"))
    return transposes + products + sum(_drop_idle_nan_guard(node) for node in nodes_of(model, "Where"))


def _einsum_as_matmul(node: ir.Node) -> bool:
    """`bhid,bhjd->bhij` and `bhij,bhjd->bhid`, in whatever letters, between activations."""
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    match = re.fullmatch(r"(\w{1,2})(\w)(\w),\1(\w\w)->\1\2(\w)", equation)
    if match is None or any(constant(value) is not None for value in node.inputs):
        return False
    leading, row, summed, right, column = match.groups()
    other, rank = operand(node, 1), len(leading) + 2
    are_distinct = len({*leading, row, summed, column}) == rank + 1
    if not are_distinct or {*right} != {summed, column} or other.shape is None:
        return False
    # Einsum broadcasts along the axis that it sums, and MatMul does not.
    sizes = [(dims_of(operand(node)) or [None])[-1], (dims_of(other) or [])[right.index(summed) - 2]]
    if sizes.count(1) == 1:
        return False
    name = node.outputs[0].name or ""
    if right[0] == column:
        order = (*range(rank - 2), rank - 1, rank - 2)
        shape = ir.Shape([other.shape[axis] for axis in order])
        other = insert_before(node, "Transpose", [other], f"{name}/transposed", perm=order)
        other.shape = shape
    product = insert_before(node, "MatMul", [operand(node), other], name)
    product.shape = node.outputs[0].shape
    bypass(node, product)
    return True


def _transpose_in_one_step(restore: ir.Node) -> bool:
    """The keys are flattened to three axes, transposed, and given their leading axes back."""
    transpose = producer(restore.inputs[0], "Transpose")
    flatten = transpose and producer(transpose.inputs[0], "Reshape")
    if not transpose or not flatten or tuple(transpose.attributes.get_ints("perm", ())) != (0, 2, 1):
        return False
    keys = operand(flatten)
    dims = dims_of(keys)
    if keys.shape is None or dims is None or len(dims) != 4:
        return False
    batch, heads, length, width = dims
    stacked = batch * heads if isinstance(batch, int) and isinstance(heads, int) else None
    flat = reshape_target(flatten) or []
    if flat[1:] != [length, width] and not _fits(flat, [stacked, length, width]):
        return False
    if not _fits(reshape_target(restore) or [], [batch, heads, width, length]):
        return False
    order = (0, 1, 3, 2)
    transposed = insert_before(restore, "Transpose", [keys], restore.outputs[0].name or "", perm=order)
    restore.outputs[0].shape = transposed.shape = ir.Shape([keys.shape[axis] for axis in order])
    bypass(restore, transposed)
    return True


def _fits(target: list[Dim], dims: list[Dim]) -> bool:
    return len(target) == len(dims) and all(a in (b, -1) for a, b in zip(target, dims, strict=True))


def _drop_idle_nan_guard(where: ir.Node) -> bool:
    """Where(IsNaN(p), 0, p) is for a row that is -inf throughout, which a finite mask cannot give."""
    test, softmax = producer(where.inputs[0], "IsNaN"), producer(where.inputs[2], "Softmax")
    if not test or not softmax or test.inputs[0] is not where.inputs[2] or scalar(where.inputs[1]) != 0:
        return False
    add = producer(softmax.inputs[0], "Add")
    if not add or not producer(add.inputs[0], "MatMul") or not _is_finite(operand(add, 1)):
        return False
    bypass(where, softmax.outputs[0])
    return True


def _is_finite(mask: ir.Value) -> bool:
    if node := producer(mask, "Where"):
        return _is_finite(operand(node, 1)) and _is_finite(operand(node, 2))
    array = constant(mask)
    return array is not None and bool(np.isfinite(array).all())
