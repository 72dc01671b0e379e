"""Types that an engine takes or returns at most, and cannot compute in."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, take_over
from pipeline.conversion.graph.formulas import Formula
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import constant, is_op, name_of, nodes_of, operand
from pipeline.runtime.graph.operators import QUANTIZERS, has_subgraphs

_T = ir.DataType
# The parser narrows float64 by itself. Done here, the check on the CPU sees what that costs.
_HELD_AS = {_T.DOUBLE: _T.FLOAT} | dict.fromkeys((_T.UINT8, _T.INT8, _T.UINT16, _T.INT16), _T.INT32)
_MAY_OVERFLOW = ("Abs", "Add", "BitwiseNot", "Cast", "Div", "Mul", "Neg", "ScatterElements", "Sub")
_NOT_IN_INT32 = ("BitShift", "CastLike", "MaxPool", "Resize")


def hold_in_32_bits(model: ir.Model) -> int:
    """Small integers wrap around as they did. Quantized tensors stay as they are."""
    quantized = _quantized(model)
    nodes = [node for node in model.graph.all_nodes() if _is_affected(node, quantized)]
    if not nodes:
        return 0
    fresh = FreshNames(model)
    held: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        op = Formula(node, fresh)
        for index, value in enumerate(node.inputs):
            if value is None or (dtype := _held_as(value)) is None:
                continue
            if value not in held and (array := constant(value)) is not None:
                held[value] = add_constant(model.graph, fresh.like(value, "held"), _converted(array, dtype))
            wide = held.get(value) or op.cast(value, dtype)
            wide.type, wide.shape = ir.TensorType(dtype), value.shape
            node.replace_input_with(index, wide)
        for value in node.outputs:
            if dtype := _held_as(value):
                declared, wide = _retype(node, value, dtype, fresh)
                held[declared] = wide
    return len(nodes)


def _held_as(value: ir.Value | None) -> ir.DataType | None:
    is_tensor = value is not None and isinstance(value.type, ir.TensorType)
    return _HELD_AS.get(value.dtype) if is_tensor and value and value.dtype else None


def _is_affected(node: ir.Node, quantized: set[ir.Value]) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value and _held_as(value)]
    if node.domain or has_subgraphs(node) or is_op(node, "Constant") or quantized.intersection(values):
        return False
    if is_op(node, *_NOT_IN_INT32) and any(value.dtype != _T.DOUBLE for value in values):
        return False
    if is_op(node, "Cast"):  # at the edge of the graph, it is what the builder wants
        return any(not v.is_graph_input() and (v.uses() or not v.is_graph_output()) for v in values)
    return bool(values)


def _quantized(model: ir.Model) -> set[ir.Value]:
    integer_layers = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
    waiting, found = list(nodes_of(model, *QUANTIZERS, *integer_layers)), set()
    while waiting:
        node = waiting.pop()
        for value in (*node.inputs, *node.outputs):
            if value is not None and value not in found and _held_as(value) == _T.INT32:
                found.add(value)
                waiting += filter(None, (value.producer(), *value.consumers()))
    return found


def _converted(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    if dtype == _T.FLOAT:
        largest = float(np.finfo(np.float32).max)
        array = np.where(np.isinf(array), array, array.clip(-largest, largest))
    return array.astype(dtype.numpy())


def _retype(
    node: ir.Node, value: ir.Value, dtype: ir.DataType, fresh: FreshNames
) -> tuple[ir.Value, ir.Value]:
    """The output in its declared type, for whoever still wants that, and as it is held."""
    declared = value.dtype
    assert declared is not None
    for name in {"to", "dtype"} & node.attributes.keys():
        node.attributes[name] = ir.AttrInt64(name, dtype.value)
    if is_op(node, "ConstantOfShape"):
        fill = _converted(node.attributes["value"].as_tensor().numpy(), dtype)
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill))
    value.type = ir.TensorType(dtype)
    back = Formula(node, fresh).Cast(value, to=declared.value)
    back.type, back.shape = ir.TensorType(declared), value.shape
    take_over(back, value, fresh(f"{name_of(back)}/held"))
    cast = back.producer()
    assert cast is not None
    if dtype == _T.INT32 and is_op(node, *_MAY_OVERFLOW):
        op, low, span = Formula(cast, fresh), np.int32(declared.min), np.int32(2**declared.bitwidth)
        cast.replace_input_with(0, op.Add(op.Mod(op.Sub(value, low), span), low))
    wide = operand(cast)
    wide.type, wide.shape = value.type, value.shape
    return back, wide
