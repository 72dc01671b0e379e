"""Rewrites around LayerNormalization, where a transformer on a CPU spends its time between products."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.onnxruntime.integer_kernels import BIAS_INPUT, INTEGER_PRODUCT
from pipeline.conversion.graph.edit import bypass, set_constant
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.queries import (
    constant,
    input_of,
    is_float,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    producer,
)


def fold_into_norms(model: ir.Model) -> int:
    """A norm's own bias and scale take over an Add and a Mul by constants, such as those of smoothing."""
    return sum(_fold_offset(node) + _fold_factor(node) for node in nodes_of(model, "LayerNormalization"))


def keep_residuals_out_of_norms(model: ir.Model) -> int:
    """An Add before a norm is spelt as a Sum, which ONNX Runtime does not fuse with it.

    Its fused SkipLayerNormalization takes several times as long on a CPU as the two apart.
    """
    count = 0
    for node in nodes_of(model, "LayerNormalization"):
        add = producer(node.inputs[0], "Add")
        if add and all(constant(value) is None for value in add.inputs):
            add.op_type = "Sum"
            count += 1
    return count


def _fold_offset(norm: ir.Node) -> bool:
    """A residual sum that also reads the norm loses the offset again, through its layer's bias."""
    readers = norm.outputs[0].consumers()
    add = next((node for node in readers if _applied(norm, node, "Add") is not None), None)
    layers = [_layer_beside(norm, node) for node in readers if node is not add]
    if add is None or None in layers or norm.outputs[0].is_graph_output():
        return False
    offset = _applied(norm, add, "Add")
    assert offset is not None
    _change(norm, 2, _constant_or_zero(norm, 2) + offset)
    for layer in filter(None, layers):
        _change(layer, BIAS_INPUT, _constant_or_zero(layer, BIAS_INPUT) - offset)
    bypass(add, norm.outputs[0])
    return True


def _fold_factor(norm: ir.Node) -> bool:
    mul = only_consumer(norm.outputs[0])
    if mul is None or (factor := _applied(norm, mul, "Mul")) is None:
        return False
    for index in (1, 2):
        _change(norm, index, _constant_or_zero(norm, index) * factor)
    bypass(mul, norm.outputs[0])
    return True


def _applied(norm: ir.Node, node: ir.Node, op_type: str) -> np.ndarray | None:
    """The constant, one for each channel, that the node applies to the result of a norm with constants."""
    vector = constant(node.inputs[1]) if is_op(node, op_type) and is_float(norm.outputs[0]) else None
    stored = [constant(value) for value in norm.inputs[1:] if value is not None]
    if vector is None or vector.ndim != 1 or any(a is None or a.shape != vector.shape for a in stored):
        return None
    return vector


def _layer_beside(norm: ir.Node, node: ir.Node) -> ir.Node | None:
    """The integer product, as wide as the norm, that only this node reads, and adds to the norm's result."""
    if not is_op(node, "Add"):
        return None
    other = operand(node, int(node.inputs[0] is norm.outputs[0]))
    layer = other.producer()
    if layer is None or layer.op_type != INTEGER_PRODUCT or only_consumer(other) is not node:
        return None
    bias, weight = input_of(layer, BIAS_INPUT), constant(layer.inputs[1])
    is_as_wide = weight is not None and operand(norm, 1).shape == weight.shape[-1:]
    return layer if is_as_wide and (bias is None or constant(bias) is not None) else None


def _constant_or_zero(node: ir.Node, index: int) -> np.ndarray:
    stored = constant(input_of(node, index))
    return np.zeros((), np.float32) if stored is None else stored


def _change(node: ir.Node, index: int, values: np.ndarray) -> None:
    """The result gets a name by which it is not compared with the float graph's."""
    set_constant(node, index, values, f"{node.name}/input{index}")
    node.outputs[0].name = f"{node.outputs[0].name}{LAYOUT_MARK}folded"
