"""Tools write the newest opset, which servers refuse. Go back as far as every operator means the same."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from pipeline.runtime.graph.ir_version import TYPE_ATTRIBUTES

_WIDELY_READ = 22  # the last opset of IR version 10
# From there up to `_LAST_COMPARED`, their new versions differ only for types that are not plain.
_ONLY_GAINED_TYPES = frozenset(
    {"Cast", "CastLike", "Constant", "ConstantOfShape", "Flatten", "Identity", "If", "Loop", "Pad"}
    | {"Reshape", "Scan", "Shape", "Size", "Squeeze", "Transpose", "Unsqueeze"}
)
_LAST_COMPARED = 28
_LAST_PLAIN_TYPE = ir.DataType.BFLOAT16


def lower_opset(model: ir.Model) -> None:
    opset = model.opset_imports[""]
    if model.functions or not _WIDELY_READ < opset <= onnx.defs.onnx_opset_version():
        return
    nodes = [node for node in model.graph.all_nodes() if node.domain == ""]
    operators = {node.op_type for node in nodes}
    if not all(onnx.defs.has(operator, opset, "") for operator in operators):
        return
    needed = {operator: onnx.defs.get_schema(operator, opset).since_version for operator in operators}
    if all(code <= _LAST_PLAIN_TYPE for code in _types(model)):
        for operator in operators & _ONLY_GAINED_TYPES:
            if needed[operator] <= _LAST_COMPARED:
                del needed[operator]
        for node in nodes:
            if node.op_type in ("Cast", "CastLike"):
                node.attributes.pop("round_mode", None)  # new in opset 24, and only for float8e8m0
    model.opset_imports[""] = max([_WIDELY_READ, *needed.values()])


def _types(model: ir.Model) -> Iterator[int]:
    """Also those that no value declares."""
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    for node in model.graph.all_nodes():
        values += node.outputs
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR:
                yield attribute.as_tensor().dtype
            elif name in TYPE_ATTRIBUTES and attribute.type == ir.AttributeType.INT:
                yield attribute.as_int()
    yield from (value.dtype for value in values if value.dtype is not None)
