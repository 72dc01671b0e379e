"""A query that may attend to no key gets zeros from scaled_dot_product_attention.

The exporter's graph gives it the mean of the values under a boolean mask, and NaN under an additive one.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import take_over
from pipeline.conversion.graph.names import exporter_operation
from pipeline.conversion.graph.queries import is_op, name_of, operand, producer


def zero_fully_masked_rows(exported: ir.Model) -> None:
    """A repair of the export and not a pass: an ONNX source means what its graph says."""
    for graph in exported.graphs():
        calls: dict[str, list[ir.Node]] = {}
        for node in graph:
            if (call := exporter_operation(node)).startswith("scaled_dot_product_attention"):
                calls.setdefault(call, []).append(node)
        for nodes in calls.values():
            _repair(nodes)


def _repair(nodes: list[ir.Node]) -> None:
    add = next((producer(node.inputs[0], "Add") for node in nodes if is_op(node, "Softmax")), None)
    if add is None:
        return
    mask, result = operand(add, 1), [node for node in nodes if is_op(node, "MatMul")][-1].outputs[0]
    is_boolean = any(is_op(node, "IsNaN") for node in nodes)
    # The mask of is_causal=True leaves each query its first key.
    if result.dtype is None or (mask.producer() in nodes and not is_boolean):
        return
    dtype = result.dtype.numpy()
    added: list[ir.Node] = []

    def apply(op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, metadata_props=dict(add.metadata_props))
        node.name = node.outputs[0].name = f"{result.name}/empty_rows_{len(added)}"
        added.append(node)
        return node.outputs[0]

    def number(value: Any, dtype: Any = dtype) -> ir.Value:
        return apply("Constant", value=ir.tensor(np.array(value, dtype)))

    # The exporter has turned a boolean mask into zeros and the lowest float.
    highest = apply("ReduceMax", mask, number([-1], np.int64))
    has_key, zero = apply("Greater", highest, number(-1 if is_boolean else -np.inf)), number(0)
    if not is_boolean:
        add.replace_input_with(1, apply("Where", has_key, mask, zero))
    factor = apply("Where", has_key, number(1), zero)
    add.prepend(added)

    zeroed = apply("Mul", result, factor)
    zeroed.type, zeroed.shape = result.type, result.shape
    take_over(zeroed, result, name_of(zeroed))
