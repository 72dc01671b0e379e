"""Joining a decoder's products that read one tensor, such as those of the queries, keys and values."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.onnxruntime.block_kernels import PRODUCT
from pipeline.conversion.engine.onnxruntime.decoder.interface import decoder_inputs
from pipeline.conversion.graph.edit import add_constant, add_ints, bypass
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.queries import constant, is_float, is_op, only_consumer, operand


def join_products(model: ir.Model) -> int:
    """For one token, starting a product and its threads is a fair part of its time."""
    if not decoder_inputs(model):
        return 0
    groups: dict[Hashable, list[ir.Node]] = {}
    for node in filter(_has_own_weights, model.graph):
        form = [(name, each.value) for name, each in node.attributes.items() if name != "N"]
        groups.setdefault((operand(node), node.op_type, *form), []).append(node)
    joined = [nodes for nodes in groups.values() if len(nodes) > 1]
    for nodes in joined:
        _join(nodes)
    return len(joined)


def _has_own_weights(node: ir.Node) -> bool:
    is_packed = node.op_type == PRODUCT and len(node.inputs) == 3
    is_plain = is_op(node, "MatMul") and is_float(node.inputs[1]) and len(operand(node, 1).shape or ()) == 2
    stored = (value and value.is_initializer() and only_consumer(value) for value in node.inputs[1:])
    return (is_packed or is_plain) and all(stored)


def _join(nodes: list[ir.Node]) -> None:
    first = nodes[0]
    axis = 0 if first.op_type == PRODUCT else 1  # of a weight's columns
    weights = [_side_by_side([operand(n, at) for n in nodes], axis) for at in range(1, len(first.inputs))]
    widths = [np.shape(constant(node.inputs[1]))[axis] for node in nodes]  # type: ignore[arg-type]
    attributes = {name: sum(widths) if name == "N" else each.value for name, each in first.attributes.items()}
    product = ir.node(first.op_type, [operand(first), *weights], attributes, domain=first.domain)
    whole = product.outputs[0]
    whole.name, whole.type = f"{first.outputs[0].name}{LAYOUT_MARK}joined", first.outputs[0].type
    split = ir.node("Split", [whole, add_ints(first, *widths)], {"axis": -1}, num_outputs=len(nodes))
    for node in (product, split):
        node.metadata_props.update(first.metadata_props)
        first.prepend(node)
    for node, part in zip(nodes, split.outputs, strict=True):
        old = node.outputs[0]
        part.name, part.type, part.shape = old.name, old.type, old.shape
        bypass(node, part)


def _side_by_side(values: list[ir.Value], axis: int) -> ir.Value:
    """It is put together as the graph is saved, so that one weight is in memory at a time."""
    arrays = [array for value in values if (array := constant(value)) is not None]
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    first = values[0]
    assert first.dtype is not None and first.graph is not None
    tensor = ir.LazyTensor(lambda: ir.Tensor(np.concatenate(arrays, axis)), first.dtype, ir.Shape(shape))
    return add_constant(first.graph, f"{first.name}/joined", tensor)
