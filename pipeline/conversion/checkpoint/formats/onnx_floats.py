"""An ONNX source in fp16 or bf16 is widened to fp32, as a checkpoint is: every precision starts from that."""

from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from pipeline.conversion.graph.edit import insert_after, insert_before
from pipeline.conversion.graph.names import FreshNames
from pipeline.runtime.graph.ir_version import TYPE_ATTRIBUTES

FLOAT, FLOAT16, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16

_NARROW = (FLOAT16, BFLOAT16)
_KNOWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
# Their results depend on the type's own values or bits.
_BOUND_TO_A_TYPE = ("QuantizeLinear", "DequantizeLinear", "BitCast")


def widen(model: ir.Model) -> None:
    """Inputs and outputs in fp16 stay so. Those in bf16, which NumPy lacks, become fp32."""
    graph = model.graph
    nodes = [*graph.all_nodes(), *(node for body in model.functions.values() for node in body.all_nodes())]
    if any(node.op_type in _BOUND_TO_A_TYPE or _is_plugin(node, model) for node in nodes):
        return
    inputs, outputs = ([v for v in values if _is_half(v)] for values in (graph.inputs, graph.outputs))
    given = [value for each in model.graphs() for value in (*each.inputs, *each.initializers.values())]
    for value in (*given, *(value for node in nodes for value in node.outputs)):
        if value.const_value is not None and value.const_value.dtype in _NARROW:
            value.const_value = _widened(value.const_value)
        if value.type is not None and value.dtype in _NARROW:
            value.type = _wide_type(value.type)
    for node in nodes:
        _widen_attributes(node)
    if inputs or outputs:
        _keep_in_half(model, inputs, outputs)


def _keep_in_half(model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value]) -> None:
    graph, fresh = model.graph, FreshNames(model)
    for value in inputs:
        value.type = ir.TensorType(FLOAT16)
        if readers := list(value.uses()):
            wide = insert_before(graph[0], "Cast", [value], fresh.like(value, "Cast"), FLOAT, to=FLOAT.value)
            for reader, index in readers:
                reader.replace_input_with(index, wide)
    for value in dict.fromkeys(outputs):
        if value.producer() is not None:
            readers = list(value.uses())
            insert_after(value, "Cast", [], fresh, FLOAT16, to=FLOAT16.value)
            for reader, index in readers:
                reader.replace_input_with(index, value)
    NameFixPass()(model)


def _is_plugin(node: ir.Node, model: ir.Model) -> bool:
    return node.domain not in _KNOWN_DOMAINS and node.op_identifier() not in model.functions


def _is_half(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype == FLOAT16


def _wide_type(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_wide_type(kind.elem_type))
    return ir.TensorType(FLOAT)


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype in _NARROW:
            node.attributes[name] = ir.AttrTensor(name, _values(attribute.as_tensor()))
        elif (
            name in TYPE_ATTRIBUTES and attribute.type == ir.AttributeType.INT and attribute.value in _NARROW
        ):
            node.attributes[name] = ir.AttrInt64(name, FLOAT.value)


def _widened(tensor: ir.TensorProtocol) -> ir.LazyTensor:
    """It is computed as the graph is saved, so that one weight is in memory at a time."""
    return ir.LazyTensor(partial(_values, tensor), FLOAT, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def _values(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32))
