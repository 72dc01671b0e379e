"""The small edits that every rewrite of a graph is made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import name_of, operand


def add_constant(
    near: ir.Node | ir.Graph, name: str, values: np.ndarray | np.generic | ir.LazyTensor
) -> ir.Value:
    """A new initializer of the graph that is or holds `near`, under `name` or the next free name like it."""
    graph = near.graph if isinstance(near, ir.Node) else near
    assert graph is not None
    free, repeat = name, 0
    while free in graph.initializers:
        repeat += 1
        free = f"{name}_{repeat}"
    tensor = values if isinstance(values, ir.LazyTensor) else ir.Tensor(np.asarray(values))
    tensor.name = free
    value = ir.Value(name=free, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def add_ints(near: ir.Node | ir.Graph, *values: int) -> ir.Value:
    """A constant list of axes or sizes."""
    return add_constant(near, "_".join(map(str, ("ints", *values))), np.array(values, np.int64))


def set_constant(node: ir.Node, index: int, array: np.ndarray, name: str) -> None:
    """Give the node a constant input of its own. It takes the old one's name if no other node reads that."""
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    old = node.inputs[index]
    node.replace_input_with(index, None)
    if old is not None and old.is_initializer() and not old.uses() and not old.is_graph_output():
        assert old.graph is not None and old.name is not None
        old.graph.initializers.pop(old.name)
        name = old.name
    node.replace_input_with(index, add_constant(node, name, array))


def insert_before(
    anchor: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    name: str,
    dtype: ir.DataType | None = None,
    /,
    **attributes: Any,
) -> ir.Value:
    """The output, called `name`, of a new node in the anchor's module.

    Give `dtype` for an elementwise node, whose output then has its first input's shape.
    Otherwise the output has that input's type, and no shape until one is inferred.
    """
    node = ir.node(op_type, inputs, attributes, name=f"{name_of(anchor)}/{op_type}")
    node.metadata_props.update(anchor.metadata_props)
    anchor.prepend(node)
    first, output = operand(node), node.outputs[0]
    output.name, output.dtype = name, dtype or first.dtype or ir.DataType.UNDEFINED
    if dtype and first.shape is not None:
        output.shape = first.shape.copy()
    return output


def insert_after(
    value: ir.Value,
    op_type: str,
    more: Sequence[ir.Value],
    fresh: FreshNames,
    dtype: ir.DataType,
    /,
    **attributes: Any,
) -> ir.Value:
    """Pass a node's output through a new elementwise node, which takes over its name and its readers."""
    source = value.producer()
    assert source is not None
    result = insert_before(source, op_type, [value, *more], fresh.like(value, op_type), dtype, **attributes)
    return take_over(result, value, fresh.like(value, f"before_{op_type}"))


def take_over(result: ir.Value, value: ir.Value, new_name: str) -> ir.Value:
    """Give the name and the readers of `value` to `result`, which a new node computes from it."""
    source, node = value.producer(), result.producer()
    assert source is not None and node is not None
    source.append(node)
    value.name, result.name = new_name, value.name
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    node.replace_input_with(0, value)
    return result


def bypass(node: ir.Node, replacement: ir.Value) -> None:
    """Remove the node, and let its readers read `replacement`. A graph output keeps its name."""
    output, graph = node.outputs[0], node.graph
    assert graph is not None
    if output.is_graph_output():
        source = replacement.producer()
        if source is None or source.graph is not graph or replacement.is_graph_output():
            replacement = insert_before(node, "Identity", [replacement], "")
        replacement.name, replacement.type, replacement.shape = output.name, output.type, output.shape
    output.replace_all_uses_with(replacement, replace_graph_outputs=True)
    graph.remove(node, safe=True)
