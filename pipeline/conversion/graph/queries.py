"""Asking about the nodes and constants of a graph."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def is_lookup(node: ir.Node) -> bool:
    """Whether it takes rows of its first input, as an embedding does."""
    return is_op(node, "Gather") and node.attributes.get_int("axis", 0) == 0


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


def scalar(value: ir.Value | None) -> float | None:
    """The value of a constant that has only one."""
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def same_values(one: np.ndarray, other: np.ndarray) -> bool:
    """Row by row, since weights that differ do so at once."""
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and np.array_equal(one[:1], other[:1]) and np.array_equal(one, other)


def permutation(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]]:
    """The tensor behind any Transposes, and the order in which `value` has its axes."""
    assert value.shape is not None
    order = tuple(range(len(value.shape)))
    while node := producer(value, "Transpose"):
        step = node.attributes.get_ints("perm") or range(len(order))[::-1]
        value, order = operand(node), tuple(step[axis] for axis in order)
    return value, order
