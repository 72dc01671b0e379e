"""Reading and writing the scale and zero point of a Q or DQ node."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import set_constant
from pipeline.conversion.graph.names import layer_name
from pipeline.conversion.graph.queries import constant, input_of, is_op, nodes_of, operand
from pipeline.core.errors import ModelError

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
USE_FLOAT_MODEL = "Quantize it statically to 8 bits, or convert the float model with calibration data."

_EIGHT_BITS = (ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Encoding:
    """real = (stored - zero_point) * scale. Both are scalars, or have a value for each index of `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray  # of the stored type
    axis: int

    @classmethod
    def of(cls, node: ir.Node) -> "Encoding | None":
        """None where it is computed at run time, or changes from block to block."""
        scale, dtype = constant(node.inputs[1]), stored_type(node)
        if scale is None or dtype is None or node.attributes.get_int("block_size"):
            return None
        zero_point = constant(node.inputs[2]) if input_of(node, 2) else np.zeros(scale.shape, dtype.numpy())
        if zero_point is None:
            return None
        shape = () if scale.size == 1 else scale.shape
        return cls(scale.reshape(shape), zero_point.reshape(shape), node.attributes.get_int("axis", 1))

    def write(self, node: ir.Node) -> None:
        """All three are written out, since TensorRT's defaults differ from ONNX's."""
        name = node.outputs[0].name
        set_constant(node, 1, self.scale, f"{name}/scale")
        set_constant(node, 2, self.zero_point, f"{name}/zero_point")
        node.attributes["axis"] = ir.AttrInt64("axis", self.axis if self.scale.ndim else 0)
        node.attributes.pop("output_dtype", None)

    def along(self, values: np.ndarray, rank: int) -> np.ndarray:
        """`values`, one for each scale, shaped to broadcast against the tensor."""
        return values.reshape(-1, *[1] * (rank - 1 - self.axis % rank)) if values.ndim else values

    def steps(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.int64) - self.along(self.zero_point, stored.ndim)


def stored_type(node: ir.Node) -> ir.DataType | None:
    if zero_point := input_of(node, 2):
        return zero_point.dtype
    if node.op_type == DEQUANTIZE:
        return operand(node).dtype
    return ir.DataType(node.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)


def refusal(node: ir.Node, cause: str) -> ModelError:
    """An error that names the layer which the node quantizes for."""
    layer = node
    while is_op(layer, QUANTIZE, DEQUANTIZE) and layer.successors():
        layer = layer.successors()[0]
    return ModelError(
        f"The layer {layer_name(layer if is_op(layer, *WEIGHTED) else node)} {cause}", USE_FLOAT_MODEL
    )


def refuse_other_types(model: ir.Model) -> None:
    for node in nodes_of(model, QUANTIZE, DEQUANTIZE):
        dtype = stored_type(node)
        is_bias = dtype == ir.DataType.INT32 and constant(node.inputs[0]) is not None
        if dtype is not None and dtype not in _EIGHT_BITS and not is_bias:
            raise refusal(
                node, f"is quantized to {dtype.name.lower()}, and only int8 and uint8 are converted"
            )
