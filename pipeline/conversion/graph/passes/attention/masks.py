"""The masks of an attention block, as the one additive bias that the fused operator takes."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import add_constant, add_ints, insert_before
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.passes.attention.matching import Block
from pipeline.conversion.graph.queries import input_of, operand, producer, scalar

# Adding this rounds any score away, as a fill does. Adding -1e9 leaves those over 32 to tell apart.
_ABSORBING_FILL = -1e30


def is_causal(block: Block) -> bool:
    """Whether the only mask is the exporter's for `is_causal=True`, over as many keys as queries."""
    if len(block.masking) != 1 or _lengths(block)[0] != _lengths(block)[1]:
        return False
    add, position = block.masking[0]
    where = producer(add.inputs[1 - position], "Where") if add.op_type == "Add" else None
    equal = where and producer(where.inputs[0], "Equal")
    lower = equal and producer(equal.inputs[0], "Trilu")
    ones = lower and producer(lower.inputs[0], "Expand")
    return bool(
        where
        and equal
        and lower
        and ones
        and (scalar(where.inputs[1]) or 0) <= np.finfo(np.float32).min
        and [scalar(where.inputs[2]), scalar(equal.inputs[1]), scalar(ones.inputs[0])] == [0, 0, 1]
        and lower.attributes.get_int("upper", 1) == 0
        and (input_of(lower, 1) is None or scalar(lower.inputs[1]) == 0)
    )


class Biases:
    """Makes each bias once: the layers of a model nearly always share theirs."""

    def __init__(self) -> None:
        self._made: dict[Hashable, ir.Value] = {}

    def of(self, block: Block, queries: ir.Value, keys: list[tuple[ir.Value, int]]) -> ir.Value:
        """[batch or 1, heads or 1, queries, keys]. Each of `keys` is a tensor and its length axis."""
        steps = tuple(
            (node.op_type, *(None if i == position else value for i, value in enumerate(node.inputs)))
            for node, position in block.masking
        )
        key = (block.result.graph, steps, _lengths(block), len(block.query.shape or ()))
        if key not in self._made:
            self._made[key] = _at_full_size(block, _on_zero_scores(block), queries, keys)
        return self._made[key]


def _lengths(block: Block) -> tuple[Hashable, Hashable]:
    return (dims_of(block.query) or [])[-2], (dims_of(block.transposed_key) or [])[-1]


def _on_zero_scores(block: Block) -> ir.Value:
    """What the masking steps make of scores that are all zero is what they add to any."""
    bias, dtype = None, block.query.dtype
    assert dtype is not None
    for node, position in block.masking:
        if bias is None and node.op_type == "Add":
            bias = operand(node, 1 - position)
            continue
        inputs = list(node.inputs)
        inputs[position] = bias or add_constant(node, "zero", np.zeros((), dtype.numpy()))
        fill = scalar(inputs[3 - position]) if node.op_type == "Where" else None
        if fill is not None and fill > _ABSORBING_FILL:
            inputs[3 - position] = add_constant(node, "fill", np.array(_ABSORBING_FILL, dtype.numpy()))
        bias = insert_before(block.result, node.op_type, inputs, f"{node.outputs[0].name}{LAYOUT_MARK}bias")
        bias.dtype = dtype
    assert bias is not None
    return bias


def _at_full_size(
    block: Block, bias: ir.Value, queries: ir.Value, keys: list[tuple[ir.Value, int]]
) -> ir.Value:
    anchor, name = block.result, f"{bias.name}{LAYOUT_MARK}full"
    dims = dims_of(bias) or []
    if len(dims) == 4 and tuple(dims[2:]) == _lengths(block):
        return bias

    def size(value: ir.Value, axis: int) -> ir.Value:
        result = insert_before(anchor, "Shape", [value], f"{value.name}/length", start=axis, end=axis + 1)
        result.dtype = ir.DataType.INT64
        return result

    key_count = size(*keys[0])
    for more in keys[1:]:
        key_count = insert_before(anchor, "Add", [key_count, size(*more)], f"{key_count.name}/total")
    leading = add_ints(anchor, *[1] * (len(block.query.shape or ()) - 2))
    shape = insert_before(anchor, "Concat", [leading, size(queries, 1), key_count], f"{name}/shape", axis=0)
    bias = insert_before(anchor, "Expand", [bias, shape], name)
    if len(block.query.shape or ()) == 3:
        bias = insert_before(anchor, "Unsqueeze", [bias, add_ints(anchor, 1)], f"{name}/heads")
    return bias
