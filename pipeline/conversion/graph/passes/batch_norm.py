"""Folding a per-channel scale and shift into the layer before it."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import bypass, set_constant
from pipeline.conversion.graph.passes.quantized.encoding import Encoding
from pipeline.conversion.graph.queries import (
    constant,
    input_of,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    producer,
)


def fold_batch_norm(model: ir.Model) -> int:
    """Fold BatchNorm into a convolution or Gemm, and its frozen form (Mul, Add) into a convolution."""
    with np.errstate(all="ignore"):
        return sum(_fold_into(layer) for layer in nodes_of(model, "Conv", "ConvTranspose", "Gemm"))


def _fold_into(layer: ir.Node) -> int:
    # A quantized weight keeps its integers, and its scales take the factors.
    dequantizer = _per_channel_dequantizer(layer)
    weight = constant(dequantizer.inputs[0] if dequantizer else layer.inputs[1])
    bias = np.zeros(()) if input_of(layer, 2) is None else constant(layer.inputs[2])
    if weight is None or bias is None:
        return 0
    followers, scale, shift = _affine_followers(layer, weight)
    if not followers:
        return 0
    if dequantizer and (steps := constant(dequantizer.inputs[1])) is not None:
        factors = (steps * scale).astype(steps.dtype)
    else:
        factors = _scale_channels(layer, weight, scale).astype(weight.dtype)
    new_bias = (layer.attributes.get_float("beta", 1.0) * bias * scale + shift).astype(factors.dtype)
    is_finite = np.isfinite(factors).all() and np.isfinite(new_bias).all()
    if not is_finite or (dequantizer and factors.min() <= 0):
        return 0
    name = operand(layer, 1).name or "weight"
    set_constant(dequantizer or layer, 1, factors, f"{name}/scale" if dequantizer else name)
    set_constant(layer, 2, new_bias, f"{name.removesuffix('.weight')}.bias")
    layer.attributes.pop("beta", None)
    for follower in followers:
        bypass(follower, layer.outputs[0])
    return len(followers)


def _affine_followers(layer: ir.Node, weight: np.ndarray) -> tuple[list[ir.Node], np.ndarray, np.ndarray]:
    """The chain of nodes that only scale and shift the layer's channels, and what they do together."""
    channels = _output_channels(layer, weight)
    followers, scale, shift = [], np.ones(channels), np.zeros(channels)
    value = layer.outputs[0]
    while (node := only_consumer(value)) and node.graph is layer.graph:
        # After a Gemm, a Mul or Add is the model's own arithmetic, which the runtimes fuse.
        if layer.op_type == "Gemm" and node.op_type != "BatchNormalization":
            break
        affine = _scale_and_shift(node, value, channels, weight.ndim)
        if affine is None:
            break
        followers.append(node)
        scale, shift, value = scale * affine[0], shift * affine[0] + affine[1], node.outputs[0]
    return followers, scale, shift


def _per_channel_dequantizer(layer: ir.Node) -> ir.Node | None:
    node = producer(layer.inputs[1], "DequantizeLinear")
    if node is None or layer.op_type != "Conv" or only_consumer(node.outputs[0]) is None:
        return None
    encoding = Encoding.of(node)
    return node if encoding and encoding.scale.ndim and encoding.axis == 0 else None


def _output_channels(layer: ir.Node, weight: np.ndarray) -> int:
    if layer.op_type == "ConvTranspose":
        return weight.shape[1] * layer.attributes.get_int("group", 1)
    return weight.shape[1 if layer.op_type == "Gemm" and not layer.attributes.get_int("transB", 0) else 0]


def _scale_channels(layer: ir.Node, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if layer.op_type == "ConvTranspose":
        groups = layer.attributes.get_int("group", 1)
        grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    if layer.op_type == "Gemm" and not layer.attributes.get_int("transB", 0):
        return weight * scale
    return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))


def _scale_and_shift(
    node: ir.Node, x: ir.Value, channels: int, rank: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """What `node` does to each channel of `x`, if that is all it does."""
    others = [constant(value) for value in node.inputs if value is not x]
    arrays = [array.astype(np.float64) for array in others if array is not None]
    if len(arrays) != len(others):
        return None
    if is_op(node, "BatchNormalization") and not node.attributes.get_int("training_mode", 0):
        if node.inputs[0] is not x or any(output.uses() for output in node.outputs[1:]):
            return None
        gamma, beta, mean, variance = arrays
        scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return scale, beta - mean * scale
    divides = is_op(node, "Div") and node.inputs[0] is x
    if divides or is_op(node, "Mul", "Add"):
        shape = (1,) * (rank - arrays[0].ndim) + arrays[0].shape
        if shape != (1, channels, *[1] * (rank - 2)):
            return None
        values = 1 / arrays[0].ravel() if divides else arrays[0].ravel()
        return (np.ones(channels), values) if node.op_type == "Add" else (values, np.zeros(channels))
    return None
