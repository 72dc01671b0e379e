"""What the operators of ONNX do with float types."""

from functools import cache

import onnx
import onnx_ir as ir

# Their float outputs only rearrange or pick among the values of their float inputs.
MOVERS = frozenset({
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "MaxPool", "Pad", "Relu", "Reshape", "ScatterND", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze",
})  # fmt: skip
CONVOLUTIONS = ("Conv", "ConvTranspose")
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# Many operators take bf16 from this opset on. These are the ones that TensorRT was seen to build in it.
BF16_OPSET = 22
LATE_IN_BF16 = ("Conv", "LSTM", "RNN")


def accepts(node: ir.Node, opset: int, dtype: ir.DataType) -> tuple[list[bool], list[bool]]:
    """For each input and each output of a standard node, whether it may have this type."""
    if dtype == ir.DataType.BFLOAT16 and node.op_type in LATE_IN_BF16:
        opset = max(opset, BF16_OPSET)
    inputs, outputs = _formal_parameters(node.op_type, opset, f"tensor({dtype.name.lower()})")
    return (
        [inputs[min(index, len(inputs) - 1)] for index in range(len(node.inputs))],
        [outputs[min(index, len(outputs) - 1)] for index in range(len(node.outputs))],
    )


def is_standard(node: ir.Node, opset: int) -> bool:
    return node.domain == "" and onnx.defs.has(node.op_type, opset, "")


def has_subgraphs(node: ir.Node) -> bool:
    return any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())


@cache
def _formal_parameters(op: str, opset: int, type_name: str) -> tuple[list[bool], list[bool]]:
    schema = onnx.defs.get_schema(op, opset)
    return [type_name in p.types for p in schema.inputs], [type_name in p.types for p in schema.outputs]
