"""The rules that TensorRT's builders are known to enforce, checked before a GPU is asked for."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.convert.graph.edit import constant, input_of, is_op, operand, producer
from pipeline.convert.graph.names import module_path
from pipeline.convert.precision.layers import CONVOLUTIONS, Layer
from pipeline.runtime.graph.operators import QUANTIZERS

# Which builds a rule holds for.
Scope = Literal["all", "rtx", "rtx-sm75", "no-plugins"]

_OPSETS = range(9, 25)
_EIGHT_BITS = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
_INTEGER_OPERATORS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
_NOT_IN_RTX = ("Det", "NonZero")
_FINDINGS_IN_A_SCOPE = 5


class Finding(NamedTuple):
    scope: Scope
    text: str


def lint(model: ir.Model) -> list[Finding]:
    """The first few findings of each scope. None does not promise that the graph builds."""
    found: dict[Scope, list[Finding]] = {}
    if (opset := model.opset_imports[""]) not in _OPSETS:
        found["all"] = [Finding("all", f"the graph has opset {opset}, and TensorRT reads opsets 9 to 24")]
    for node in model.graph.all_nodes():
        where = f" in module '{path}'" if (path := module_path(node)) else ""
        for scope, text in (*_operator_rules(node), *(("all", text) for text in _quantization_rules(node))):
            finding = Finding(scope, f"{node.op_type} node '{node.name}'{where} {text}")
            found.setdefault(finding.scope, []).append(finding)
    return [finding for findings in found.values() for finding in findings[:_FINDINGS_IN_A_SCOPE]]


def _operator_rules(node: ir.Node) -> Iterator[tuple[Scope, str]]:
    if node.domain and (node.op_type != "MultiHeadAttention" or input_of(node, 3) is not None):
        yield "no-plugins", f"is an operator of {node.domain}, which takes a plugin"
    if is_op(node, *_INTEGER_OPERATORS):
        yield "all", "is an integer operator, and TensorRT takes only QuantizeLinear and DequantizeLinear"
    if is_op(node, *_NOT_IN_RTX):
        yield "rtx", "is an operator that TensorRT-RTX does not have"
    is_fp32 = bool(node.outputs) and node.outputs[0].dtype == ir.DataType.FLOAT
    if is_op(node, "Attention") and is_fp32:
        yield "rtx", "is in fp32, and TensorRT-RTX has Attention only in fp16 and bf16"
    if is_op(node, "Gemm", "MatMul") and is_fp32 and Layer(node).quantized_type is None:
        yield "rtx-sm75", "is in fp32, and on sm75 TensorRT-RTX multiplies matrices only in fp16"


def _quantization_rules(node: ir.Node) -> Iterator[str]:
    if is_op(node, *CONVOLUTIONS, "Gemm", "MatMul"):
        yield from _layer_rules(Layer(node))
    if not is_op(node, *QUANTIZERS):
        return
    scale, zero_point = constant(node.inputs[1]), input_of(node, 2)
    stored = operand(node) if node.op_type == "DequantizeLinear" else node.outputs[0]
    if stored.dtype is not None and stored.dtype not in _EIGHT_BITS:
        yield f"is for {stored.dtype.name.lower()}, and TensorRT takes int8 or fp8, with biases in float"
    if scale is None:
        yield "has a scale that is not a constant"
    elif not (np.isfinite(scale.astype(np.float32)) & (scale > 0)).all():
        yield "has a scale that is not finite and above zero"
    if zero_point is not None and (
        (values := constant(zero_point)) is None or values.astype(np.float32).any()
    ):
        yield "has a zero point that is not zero"


def _layer_rules(layer: Layer) -> Iterator[str]:
    def has_many_scales(value: ir.Value) -> bool:
        node = producer(value, "DequantizeLinear")
        return node is not None and (scale := constant(node.inputs[1])) is not None and scale.size > 1

    if has_many_scales(layer.input):
        yield "has an input with a scale for each channel, and an activation takes one scale"
    if has_many_scales(layer.weight) and layer.weight_axis is not None:
        attributes = layer.weight.producer().attributes  # type: ignore[union-attr]
        rank = len(layer.weight.shape or (0, 0))
        wanted = rank - 1 if layer.op == "MatMul" else layer.weight_axis
        if "axis" not in attributes or attributes.get_int("axis", 0) % rank != wanted:
            yield f"needs the scales of its weights on axis {wanted}, and that axis written out"
