"""Folding the biases of the query, key and value projections into MultiHeadAttention's one bias input."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import set_constant
from pipeline.conversion.graph.passes.attention.fusion import DOMAIN, OPERATOR
from pipeline.conversion.graph.queries import constant, input_of, operand, producer

_BIAS_INPUT = 3


def fold_attention_bias(model: ir.Model) -> int:
    """The node is edited and not replaced, so its mask, past and attributes stay as they are."""
    nodes = [node for node in model.graph.all_nodes() if (node.domain, node.op_type) == (DOMAIN, OPERATOR)]
    return sum(_fold(node) for node in nodes)


def _fold(node: ir.Node) -> bool:
    dtype = operand(node).dtype
    if input_of(node, _BIAS_INPUT) or dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return False
    parts = []
    for index in range(3):
        value = input_of(node, index)
        # The operator ignores the bias of keys and values that come split into heads.
        dims = (dims_of(value) if value else None) or []
        if value is None or len(dims) != 3 or not isinstance(dims[2], int):
            return False
        parts.append(_split_off_bias(value, dims[2]) or (value, np.zeros(dims[2], dtype.numpy())))
    if all(source is node.inputs[index] for index, (source, _) in enumerate(parts)):
        return False
    for index, (source, _) in enumerate(parts):
        node.replace_input_with(index, source)
    set_constant(
        node, _BIAS_INPUT, np.concatenate([bias for _, bias in parts]), f"{node.outputs[0].name}/bias"
    )
    return True


def _split_off_bias(value: ir.Value, width: int) -> tuple[ir.Value, np.ndarray] | None:
    """For `x + bias` in either order, with one bias for all positions: x, and the bias at full width."""
    if not (add := producer(value, "Add")):
        return None
    for position in (0, 1):
        source, bias = operand(add, position), constant(add.inputs[1 - position])
        dims = dims_of(source) or []
        if bias is not None and all(size == 1 for size in bias.shape[:-1]) and dims[2:] == [width]:
            return source, np.broadcast_to(bias.ravel(), width)
    return None
