"""A graph that computes on any CPU what a lowered graph says, for checking it.

ONNX Runtime runs most fp16 nodes in fp32 and drops the casts between them, which hides overflow. It lacks
kernels for bf16, and its int8 kernels may saturate. So here each node runs in fp32, and is then rounded.
"""

import onnx_ir as ir

from pipeline.precision.editing import Editor
from pipeline.precision.narrowing import NARROW_TYPES
from pipeline.precision.operators import MOVERS, has_subgraphs, is_standard

FLOAT = ir.DataType.FLOAT
_NARROW = tuple(NARROW_TYPES.values())
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_EXACT = MOVERS | {"Where", "Neg", "Abs", "Max", "Min", "Clip"}


def needs_emulation(graph: ir.Graph) -> bool:
    return any(
        node.op_type == "DequantizeLinear" or any(value.dtype in _NARROW for value in node.outputs)
        for node in graph
    )


def emulate(model: ir.Model) -> None:
    """Rewrite in place. Run the result with the runtime's optimizations off."""
    editor = Editor(model)
    widened: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        if not _can_widen(node, model.opset_imports[""]):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in _NARROW:
                if value not in widened:
                    widened[value] = editor.before(node, "Cast", [value], FLOAT, to=FLOAT.value)
                node.replace_input_with(index, widened[value])
        for value in node.outputs:
            if (dtype := value.dtype) in _NARROW:
                _widen_attributes(node)
                value.type = ir.TensorType(FLOAT)
                rounded = editor.after(value, "Cast", [], dtype, to=int(dtype))
                if node.op_type in _EXACT:
                    widened[rounded] = value
    editor.finish()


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
