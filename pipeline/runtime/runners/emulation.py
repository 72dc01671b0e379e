"""A graph that computes on any CPU what a lowered graph says, for checking it.

ONNX Runtime runs most fp16 nodes in fp32 and drops the casts between them, which hides overflow. It lacks
kernels for bf16, and its int8 kernels may saturate. So here each node runs in fp32, or in exact integers, and
is then rounded. The optimizer keeps such rounding, and fuses nothing across it.
"""

from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.core.errors import ModelError
from pipeline.runtime.graph.operators import MOVERS, has_subgraphs, is_standard
from pipeline.runtime.graph.storage import load_graph, save_graph, weights_of
from pipeline.runtime.runners.integer_layers import look_up_before_dequantizing, sum_in_integers
from pipeline.runtime.runners.onnxruntime import Session

FLOAT = ir.DataType.FLOAT
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_EXACT = MOVERS | {"Where", "Neg", "Abs", "Max", "Min", "Clip"}
# Optimizing widens every weight once and keeps it. A larger graph widens one at a time, on each call.
_MOST_WEIGHTS_KEPT_WIDE = 1 << 27


def faithful_session(graph: Path, scratch: Path, threads: int = 1) -> Session:
    model = load_graph(graph)
    threads = _safe_threads(model, threads)
    if not any(value.dtype in _NARROW for node in model.graph for value in node.outputs):
        is_quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes())
        return Session(graph, threads, optimize=not is_quantized)
    sum_in_integers(model)
    look_up_before_dequantizing(model)
    _round_explicitly(model)
    save_graph(model, scratch / "emulated")
    if sum(weight.size for weight in weights_of(model.graph).values()) <= _MOST_WEIGHTS_KEPT_WIDE:
        with suppress(ModelError):  # a fault of the optimizer's is none of the graph's
            return Session(scratch / "emulated", threads, quantized_kernels=False)
    return Session(scratch / "emulated", threads, optimize=False)


def session_as_written(model: ir.Model, scratch: Path, threads: int) -> Session:
    save_graph(model, scratch / "graph")
    return Session(scratch / "graph", _safe_threads(model, threads), optimize=False)


def _safe_threads(model: ir.Model, threads: int) -> int:
    """Several would race in a ScatterND that reduces, and lose updates to a repeated index."""
    scatters = (node for node in model.graph.all_nodes() if node.op_type == "ScatterND")
    return (
        1 if any(node.attributes.get_string("reduction", "none") != "none" for node in scatters) else threads
    )


def _round_explicitly(model: ir.Model) -> None:
    widened: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        if not _can_widen(node, model.opset_imports[""]):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in _NARROW:
                if value not in widened:
                    node.prepend(cast := _cast(value, FLOAT))
                    widened[value] = cast.outputs[0]
                node.replace_input_with(index, widened[value])
        for value in node.outputs:
            if (dtype := value.dtype) in _NARROW:
                _widen_attributes(node)
                value.type = ir.TensorType(FLOAT)
                rounded = _rounded(node, value, dtype)
                if node.op_type in _EXACT:
                    widened[rounded] = value
    common.NameFixPass()(model)
    common.RemoveUnusedNodesPass()(model)


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    output = ir.Value(name=f"{value.name}/cast", type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": dtype.value}, outputs=[output])


def _rounded(node: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """The node's output in the narrow type, which takes over its name and its readers."""
    node.append(cast := _cast(value, dtype))
    rounded = cast.outputs[0]
    value.name, rounded.name = rounded.name, value.name
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)
    cast.replace_input_with(0, value)
    return rounded


def _can_widen(node: ir.Node, opset: int) -> bool:
    if not is_standard(node, opset) or has_subgraphs(node) or node.op_type in ("Constant", "CastLike"):
        return False
    if node.op_type == "Gather" and node.inputs[0].is_initializer():  # type: ignore[union-attr]
        return False  # the rows are widened, and not the whole table
    return all(isinstance(v.type, ir.TensorType) for v in (*node.inputs, *node.outputs) if v and v.name)


def _widen_attributes(node: ir.Node) -> None:
    for name in _TYPE_ATTRIBUTES:
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64(name, FLOAT.value)
    if node.op_type == "ConstantOfShape":
        fill = node.attributes["value"].as_tensor().numpy().astype(FLOAT.numpy())
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill))
