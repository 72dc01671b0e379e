"""Attention whose queries and keys are multiplied in integers.

The softmax's result stays in float: in 8 bits, the many small weights of a long row would be lost.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.onnxruntime.integer_kernels import INTEGER_PRODUCT, unsigned_encoding
from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import add_constant, add_ints, bypass, insert_before
from pipeline.conversion.graph.names import FreshNames, module_path, original_name
from pipeline.conversion.graph.passes.attention.fusion import DOMAIN, OPERATOR
from pipeline.conversion.graph.queries import input_of, is_float, operand
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.quantize.formats import coarsened

_MASK_INPUT = 5
_BY_HEAD, _TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)
_KEY_LIMIT = 64  # so that no pair of keys saturates: see `quantize/pairs.py`
# With no mask, the fused operator never holds all the scores, which wins from about here on.
_LONGEST_UNMASKED = 512
_BITWISE_OPSET = 18


def blocks_to_quantize(model: ir.Model, layers: Sequence[Layer], ranges: Ranges) -> list[ir.Node]:
    """Fused blocks that take at most a mask besides, in modules that have one of these quantized layers."""
    return [
        node
        for node in model.graph
        if (node.domain, node.op_type) == (DOMAIN, OPERATOR)
        and _is_plain(node)
        and model.opset_imports[""] >= _BITWISE_OPSET
        and all(_bounds(operand(node, index), ranges) for index in range(3))
        and any(_is_inside(layer, module_path(node)) for layer in layers)
    ]


def quantize_scores(block: ir.Node, ranges: Ranges, fresh: FreshNames) -> None:
    query, key, value = (operand(block, index) for index in range(3))
    result, heads = block.outputs[0], block.attributes.get_int("num_heads", 1)

    def apply(op_type: str, *inputs: ir.Value | np.generic, **attributes: Any) -> ir.Value:
        name = fresh.like(result, op_type)
        given = [v if isinstance(v, ir.Value) else add_constant(block, f"{name}/constant", v) for v in inputs]
        return insert_before(block, op_type, given, name, **attributes)

    def split(tensor: ir.Value, whole: ir.Value, order: tuple[int, ...]) -> ir.Value:
        shape = add_ints(block, 0, 0, heads, _width(whole) // heads)
        return apply("Transpose", apply("Reshape", tensor, shape), perm=order)

    def unsigned(tensor: ir.Value, scale: np.float32, zero: np.uint8) -> ir.Value:
        steps = apply("QuantizeLinear", tensor, scale, zero)
        steps.dtype = ir.DataType.UINT8
        return steps

    # All three start as uint8, which their projections can write directly.
    of_query, of_key, of_value = (_bounds(tensor, ranges) for tensor in (query, key, value))
    assert of_query and of_key and of_value
    (query_scale, zero), value_encoding = unsigned_encoding(*of_query), unsigned_encoding(*of_value)
    key_scale = np.float32(max(map(abs, of_key)) / _KEY_LIMIT or 1)
    queries, keys = unsigned(query, query_scale, zero), unsigned(key, key_scale, np.uint8(128))
    keys = apply("Clip", keys, np.uint8(128 - _KEY_LIMIT), np.uint8(128 + _KEY_LIMIT))
    keys = apply("Cast", apply("BitwiseXor", keys, np.uint8(128)), to=ir.DataType.INT8.value)
    values = apply(
        "DequantizeLinear", split(unsigned(value, *value_encoding), value, _BY_HEAD), *value_encoding
    )
    keys.dtype, values.dtype = ir.DataType.INT8, ir.DataType.FLOAT

    operands = split(queries, query, _BY_HEAD), split(keys, key, _TRANSPOSED)
    scale = np.float32(key_scale * block.attributes.get_float("scale", 1.0))
    scores = apply(INTEGER_PRODUCT, *operands, query_scale, scale, zero)
    scores.producer().domain, scores.dtype = DOMAIN, ir.DataType.FLOAT  # type: ignore[union-attr]
    if mask := input_of(block, _MASK_INPUT):
        scores = apply("Add", scores, mask)
    mixed = apply("MatMul", apply("Softmax", scores, axis=-1), values)
    merged = apply("Reshape", apply("Transpose", mixed, perm=_BY_HEAD), add_ints(block, 0, 0, _width(value)))
    merged.name, merged.shape = result.name, result.shape
    bypass(block, merged)


def _is_inside(layer: Layer, module: str) -> bool:
    return not module or f"{module_path(layer.node)}.".startswith(f"{module}.")


def _is_plain(node: ir.Node) -> bool:
    others = [value for index, value in enumerate(node.inputs) if index not in (0, 1, 2, _MASK_INPUT)]
    is_ours = "scale" in node.attributes and not node.attributes.get_int("unidirectional")
    if any(others) or not is_ours or not all(is_float(value) and _width(value) for value in node.inputs[:3]):
        return False
    length = (dims_of(operand(node, 1)) or [])[1]
    return bool(input_of(node, _MASK_INPUT)) or (isinstance(length, int) and length <= _LONGEST_UNMASKED)


def _bounds(value: ir.Value, ranges: Ranges) -> tuple[float, float] | None:
    """They hold zero."""
    low, high = ranges.bounds.get(original_name(value), (-np.inf, np.inf))
    low, high = coarsened(np.array([min(low, 0), max(high, 0)])).tolist()
    return (low, high) if np.isfinite(high - low) else None


def _width(value: ir.Value | None) -> int:
    """Of [batch, length, width]. Zero for any other shape."""
    dims = (dims_of(value) if value else None) or []
    return dims[2] if len(dims) == 3 and isinstance(dims[2], int) else 0
