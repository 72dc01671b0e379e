"""Writing one node out as a formula of other operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import name_of, nodes_of


class Formula:
    """`op.Add(x, 1)` adds a node before the one that is being replaced, and returns its output.

    A Python int or a list of them becomes an int64 constant, and a float a float32 one.
    """

    def __init__(self, anchor: ir.Node, fresh: FreshNames, body: ir.Graph | None = None) -> None:
        self._anchor, self._fresh, self._body = anchor, fresh, body

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return partial(self._apply, op_type)

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return value if value.dtype == dtype else self.Cast(value, to=dtype.value)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """As a scalar."""
        return self.Gather(self.Shape(value), axis)

    def shape(self, *sizes: ir.Value | int) -> ir.Value:
        """Of scalars."""
        return self.Concat(*([s] if isinstance(s, int) else self.Unsqueeze(s, [0]) for s in sizes), axis=0)

    def count(self, size: ir.Value | int) -> ir.Value:
        """0.0, 1.0 and so on."""
        return self.cast(self.Range(0, size, 1), ir.DataType.FLOAT)

    def repeat(
        self, times: ir.Value, step: Callable[..., Sequence[ir.Value]], *state: tuple[Any, ir.DataType, int]
    ) -> Sequence[ir.Value]:
        """A Loop over `step(op, *values)`. Each part of the state is a first value, a type and a rank."""

        def declared(value: ir.Value, dtype: ir.DataType, rank: int) -> ir.Value:
            value.type, value.shape = ir.TensorType(dtype), ir.Shape([None] * rank)
            return value

        kinds = [(ir.DataType.INT64, 0), (ir.DataType.BOOL, 0), *(part[1:] for part in state)]
        inputs = [declared(ir.Value(name=self._name("state")), *kind) for kind in kinds]
        body = ir.Graph(inputs, [], nodes=[], name="step")
        inner = Formula(self._anchor, self._fresh, body)
        results = [inner.Identity(inputs[1]), *step(inner, *inputs[2:])]
        body.outputs.extend(declared(value, *kind) for value, kind in zip(results, kinds[1:], strict=True))
        loop = self._node("Loop", [times, True, *(part[0] for part in state)], {"body": body}, len(state))
        return loop.outputs

    def _apply(self, op_type: str, /, *inputs: Any, **attributes: Any) -> ir.Value:
        return self._node(op_type, inputs, attributes, 1).outputs[0]

    def _node(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int) -> ir.Node:
        node = ir.node(op_type, [self._value(each) for each in inputs], attributes, num_outputs=outputs)
        node.name = self._fresh(f"{name_of(self._anchor)}/{op_type}")
        node.metadata_props.update(self._anchor.metadata_props)
        for output in node.outputs:
            output.name = self._name(op_type)
        if self._body is None:
            self._anchor.prepend(node)
        else:
            self._body.append(node)
        return node

    def _value(self, given: Any) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given, np.float32 if type(given) is float else None)
        return add_constant(self._anchor, self._name("constant"), array)

    def _name(self, step: str) -> str:
        return self._fresh.like(self._anchor.outputs[0], step)


Rule = Callable[[Formula, ir.Node], ir.Value | Sequence[ir.Value] | None]


def write_out(model: ir.Model, rule: Rule, *op_types: str) -> int:
    """Replace each node of these types by what `rule` writes for it. It returns None to leave one."""
    nodes, count = list(nodes_of(model, *op_types)), 0
    if not nodes:
        return 0
    fresh = FreshNames(model)
    for node in nodes:
        results = rule(Formula(node, fresh), node)
        if results is None:
            continue
        results = [results] if isinstance(results, ir.Value) else results
        for old, new in zip(node.outputs, results, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        count += 1
    return count
