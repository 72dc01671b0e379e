"""Small edits to a graph, and reading its constants."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.convert.graph.names import LAYOUT_MARK, original_name


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


class Editor:
    """Adds nodes and constants to a model's main graph, under names that are not taken."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        self._taken = set(ir.convenience.create_value_mapping(model.graph))
        self._taken.update(name_of(node) for node in model.graph.all_nodes())

    def fresh(self, name: str) -> str:
        candidate, number = name, 1
        while candidate in self._taken:
            number += 1
            candidate = f"{name}_{number}"
        self._taken.add(candidate)
        return candidate

    def constant(self, name: str, array: np.ndarray | np.generic) -> ir.Value:
        return self._initializer(name, ir.tensor(np.asarray(array, order="C")))

    def lazy_constant(
        self, name: str, dtype: ir.DataType, shape: Sequence[int], make: Callable[[], np.ndarray]
    ) -> ir.Value:
        """A constant that is computed as the graph is saved, so that one weight is in memory at a time."""
        tensor = ir.LazyTensor(
            lambda: ir.Tensor(np.asarray(make(), order="C"), dtype), dtype, ir.Shape(shape)
        )
        return self._initializer(name, tensor)

    def before(
        self,
        anchor: ir.Node,
        op: str,
        inputs: list[ir.Value],
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """The output of a new elementwise node that `anchor` is about to read."""
        node = self._node(anchor, op, inputs, dtype, attributes)
        self.graph.insert_before(anchor, node)
        return node.outputs[0]

    def after(
        self,
        value: ir.Value,
        op: str,
        more: list[ir.Value],
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Pass a node's output through a new elementwise node, which takes over its name and its readers."""
        producer = value.producer()
        assert producer is not None
        uses = list(value.uses())
        node = self._node(producer, op, [value, *more], dtype, attributes)
        result = node.outputs[0]
        value.name, result.name = self.derived_name(value, f"before_{op}"), value.name
        self.graph.insert_after(producer, node)
        for user, index in uses:
            user.replace_input_with(index, result)
        for position, output in enumerate(self.graph.outputs):
            if output is value:
                self.graph.outputs[position] = result
        return result

    def finish(self) -> None:
        """Drop what the edits left unused."""
        common.RemoveUnusedNodesPass()(self.model)

    def derived_name(self, value: ir.Value, step: str) -> str:
        """A name under which the new tensor is known to have the range of the one it comes from."""
        return self.fresh(f"{original_name(value)}{LAYOUT_MARK}{step}")

    def _initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = self.fresh(name)
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _node(
        self, origin: ir.Node, op: str, inputs: list[ir.Value], dtype: ir.DataType | None, attributes: dict
    ) -> ir.Node:
        name = self.fresh(f"{origin.name}/{op}")
        output = ir.val(self.derived_name(inputs[0], op), dtype or inputs[0].dtype)
        output.shape = inputs[0].shape and inputs[0].shape.copy()
        metadata = dict(origin.metadata_props)  # so that a builder's error still names the module
        return ir.node(op, inputs, attributes, outputs=[output], name=name, metadata_props=metadata)
