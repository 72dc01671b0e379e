"""Reading a graph's nodes and constants, and the small edits that every rewrite is made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.convert.graph.names import FreshNames


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def nodes_of(model: ir.Model, *op_types: str) -> Iterator[ir.Node]:
    """The standard nodes of these types, subgraphs included. The graph may be edited meanwhile."""
    for node in list(model.graph.all_nodes()):
        if node.graph is not None and is_op(node, *op_types):
            yield node


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `value`, if it is of one of these types."""
    node = value.producer() if value is not None else None
    return node if is_op(node, *op_types) else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if nothing else can see it."""
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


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
    node = ir.node(
        op_type, inputs, attributes, name=f"{anchor.name}/{op_type}", metadata_props={**anchor.metadata_props}
    )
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
    node = result.producer()
    assert node is not None
    source.append(node)
    value.name, result.name = fresh.like(value, f"before_{op_type}"), value.name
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


def scalar(value: ir.Value | None) -> float | None:
    """The value of a constant that has only one."""
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def add_ints(near: ir.Node, *values: int) -> ir.Value:
    """A constant list of axes or sizes."""
    return add_constant(near, "_".join(map(str, ("ints", *values))), np.array(values, np.int64))


def permutation(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]]:
    """The tensor behind any Transposes, and the order in which `value` has its axes."""
    assert value.shape is not None
    order = tuple(range(len(value.shape)))
    while node := producer(value, "Transpose"):
        step = node.attributes.get_ints("perm") or range(len(order))[::-1]
        value, order = operand(node), tuple(step[axis] for axis in order)
    return value, order
