"""Giving a tied table a number of rows at which the builder needs no second copy of it."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, add_ints, insert_before, take_over
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import constant, input_of, is_lookup, is_op, name_of, operand

_ROWS_AT_ONCE = 16


def pad_tied_tables(model: ir.Model) -> int:
    """The builder pads a layer of an odd width, such as GPT-2's 50,257 words, in a copy of its weights."""
    count = 0
    for table in list(model.graph.initializers.values()):
        shape = table.shape.numpy() if table.shape else ()
        if len(shape) != 2 or not shape[0] % _ROWS_AT_ONCE or not (readers := _readers(table, shape[0])):
            continue
        if any(map(is_lookup, readers)) and any(is_op(node, "Gemm", "MatMul") for node in readers):
            _pad(table, shape[0], readers, FreshNames(model))
            count += 1
    return count


def _readers(value: ir.Value, rows: int, axis: int = 0) -> list[ir.Node] | None:
    """Up to the lookups and the layers. None if more rows, which lie along `axis`, would upset any."""
    found = []
    for node, index in value.uses():
        if node.graph is not value.graph:
            return None
        is_flip = is_op(node, "Transpose") and node.attributes.get_ints("perm") == (1, 0)
        if index == 0 and (is_flip or is_op(node, "Cast") or _scales_each_row(node, rows, axis)):
            if (further := _readers(node.outputs[0], rows, axis ^ is_flip)) is None:
                return None
            found += [node, *further]
        elif is_lookup(node) and (index, axis) == (0, 0) and operand(node, 1).dtype:
            found.append(node)
        elif is_op(node, "Gemm", "MatMul") and index == 1 and _have_rows(node, 2, rows):
            if axis == node.attributes.get_int("transB", 0):
                return None
            found.append(node)
        else:
            return None
    return None if value.is_graph_output() else found


def _scales_each_row(node: ir.Node, rows: int, axis: int) -> bool:
    if not is_op(node, "DequantizeLinear"):
        return False
    if "block_size" in node.attributes:  # its axis is the one along which a row is cut
        return (node.attributes.get_int("axis", 1), axis) == (1, 0) and constant(node.inputs[1]) is not None
    return node.attributes.get_int("axis", 1) == axis and _have_rows(node, 1, rows)


def _have_rows(node: ir.Node, first: int, rows: int) -> bool:
    """Whether its inputs from `first` on are constants with a value for each row."""
    arrays = [constant(value) for value in node.inputs[first:] if value is not None]
    return all(array is not None and array.shape == (rows,) for array in arrays)


def _pad(table: ir.Value, rows: int, readers: list[ir.Node], fresh: FreshNames) -> None:
    def longer(value: ir.Value | None) -> np.ndarray:
        array = np.asarray(constant(value))
        return np.concatenate([array, array[-1:].repeat(-rows % _ROWS_AT_ONCE, 0)])

    table.replace_all_uses_with(add_constant(readers[0], fresh(f"{table.name}/padded"), longer(table)))
    padded: dict[ir.Value, ir.Value] = {}  # the table's readers may share its scales
    for node in readers:
        if is_lookup(node):
            _count_from_the_start(node, rows, fresh)
            continue
        for index in (1, 2) if is_op(node, "DequantizeLinear") else (2,):
            if value := input_of(node, index):
                if value not in padded:
                    padded[value] = add_constant(node, fresh(f"{value.name}/padded"), longer(value))
                node.replace_input_with(index, padded[value])
        result = node.outputs[0]
        if is_op(node, "Gemm", "MatMul"):
            bounds = [add_ints(node, number) for number in (0, rows, -1)]
            kept = insert_before(node, "Slice", [result, *bounds], fresh.like(result, "Slice"))
            kept.shape = result.shape
            take_over(kept, result, fresh.like(result, "padded"))
        result.shape = None


def _count_from_the_start(lookup: ir.Node, rows: int, fresh: FreshNames) -> None:
    """A negative index counts from the end, which has moved."""
    indices = operand(lookup, 1)
    assert indices.dtype is not None

    def apply(op_type: str, dtype: ir.DataType, *inputs: ir.Value) -> ir.Value:
        return insert_before(lookup, op_type, inputs, fresh.like(indices, op_type), dtype)

    zero, size = (
        add_constant(lookup, fresh(f"{name_of(lookup)}/rows"), np.array(number, indices.dtype.numpy()))
        for number in (0, rows)
    )
    is_negative = apply("Less", ir.DataType.BOOL, indices, zero)
    wrapped = apply("Add", indices.dtype, indices, size)
    lookup.replace_input_with(1, apply("Where", indices.dtype, is_negative, wrapped, indices))
