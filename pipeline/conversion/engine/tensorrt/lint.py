"""The rules that TensorRT's builders are known to enforce, checked before a GPU is asked for."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.obstacles import Obstacle
from pipeline.conversion.engine.tensorrt.refusals import ALL, ELSEWHERE, RTX, refusals
from pipeline.conversion.engine.tensorrt.shape_values import decided_by_values
from pipeline.conversion.graph.names import module_path
from pipeline.conversion.graph.queries import constant, constant_tensor, input_of, is_op, operand, producer
from pipeline.conversion.precision.layers import Layer
from pipeline.runtime.graph.operators import CONVOLUTIONS, QUANTIZERS

_IN_FP16 = "use `precisions: fp16`, and keep that layer out of `keep_float`"
_RTX_FP32 = replace(RTX, remedy=_IN_FP16)
_RTX_SM75 = replace(RTX, compute_capability=75, remedy=f"{_IN_FP16}, or use `backend: tensorrt`")
_FROM_FLOAT = replace(ALL, remedy="give the model from before it was quantized, or use `onnxruntime`")
_OTHER_TYPE = replace(
    ALL, remedy="cast it in a wrapper that you name as `architecture`, or use `onnxruntime`"
)
_BY_VALUES = replace(
    RTX, remedy=f"make that size a constant in a wrapper that you name as `architecture`, or {ELSEWHERE}"
)

_OPSETS = range(9, 25)
_EIGHT_BITS = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
_MOST_OF_A_KIND = 5


def lint(model: ir.Model) -> list[Obstacle]:
    """The first few obstacles to each kind of build. That there are none does not promise that it builds."""
    found: dict[Obstacle, list[str]] = defaultdict(list)
    if (opset := model.opset_imports[""]) not in _OPSETS:
        older = replace(ALL, remedy="export the model at opset 20")
        found[older].append(f"the graph has opset {opset}, and TensorRT reads opsets 9 to 24")
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.dtype == ir.DataType.DOUBLE:
            found[_OTHER_TYPE].append(f"'{value.name}' is float64, which an engine cannot take or return")
    for node in model.graph.all_nodes():
        quantization = ((_FROM_FLOAT, text) for text in _quantization_rules(node))
        for builds, text in (*refusals(node), *_precision_rules(node), *quantization):
            found[builds].append(f"{_named(node)} {text}")
    for node, name in decided_by_values(model):
        found[_BY_VALUES].append(f"{_named(node)} has a shape that the values of '{name}' decide")
    return [replace(builds, text=text) for builds, texts in found.items() for text in texts[:_MOST_OF_A_KIND]]


def _named(node: ir.Node) -> str:
    where = f" in module '{path}'" if (path := module_path(node)) else ""
    return f"{node.op_type} node '{node.name}'{where}"


def _precision_rules(node: ir.Node) -> Iterator[tuple[Obstacle, str]]:
    is_fp32 = bool(node.outputs) and node.outputs[0].dtype == ir.DataType.FLOAT
    if is_op(node, "Attention") and is_fp32:
        yield _RTX_FP32, "is in fp32, and TensorRT-RTX has Attention only in fp16 and bf16"
    if is_op(node, "Gemm", "MatMul") and is_fp32 and Layer(node).quantized_type is None:
        yield _RTX_SM75, "is in fp32, and on sm75 TensorRT-RTX multiplies matrices only in fp16"


def _quantization_rules(node: ir.Node) -> Iterator[str]:
    if is_op(node, *CONVOLUTIONS, "Gemm", "MatMul"):
        yield from _layer_rules(Layer(node))
    if not is_op(node, *QUANTIZERS):
        return
    scale, zero_point = constant(node.inputs[1]), input_of(node, 2)
    stored = operand(node) if node.op_type == "DequantizeLinear" else node.outputs[0]
    block = node.attributes.get_int("block_size", 0)
    if stored.dtype == ir.DataType.INT4 and block and (weights := constant_tensor(stored)) is not None:
        if weights.shape.numpy()[node.attributes.get_int("axis", 1)] % block:
            yield f"has weights that its blocks of {block} do not divide"
    elif stored.dtype is not None and stored.dtype not in _EIGHT_BITS:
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
        if node is None or "block_size" in node.attributes:
            return False
        return (scale := constant(node.inputs[1])) is not None and scale.size > 1

    if has_many_scales(layer.input):
        yield "has an input with a scale for each channel, and an activation takes one scale"
    if has_many_scales(layer.weight) and layer.weight_axis is not None:
        attributes = layer.weight.producer().attributes  # type: ignore[union-attr]
        rank = len(layer.weight.shape or (0, 0))
        wanted = rank - 1 if layer.op == "MatMul" else layer.weight_axis
        if "axis" not in attributes or attributes.get_int("axis", 0) % rank != wanted:
            yield f"needs the scales of its weights on axis {wanted}, and that axis written out"
