"""Folding a per-channel scale and shift into the layer before it."""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    bypass,
    constant,
    input_of,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    set_constant,
)


def fold_batch_norm(model: ir.Model) -> int:
    """Fold BatchNorm into a convolution or Gemm, and its frozen form (Mul, Add) into a convolution."""
    count = 0
    for layer in nodes_of(model, "Conv", "ConvTranspose", "Gemm"):
        while _fold_next(layer):
            count += 1
    return count


def _fold_next(layer: ir.Node) -> bool:
    follower, weight = only_consumer(layer.outputs[0]), constant(layer.inputs[1])
    bias = np.zeros(()) if input_of(layer, 2) is None else constant(layer.inputs[2])
    if follower is None or follower.graph is not layer.graph or weight is None or bias is None:
        return False
    affine = _scale_and_shift(follower, layer, _output_channels(layer, weight), weight.ndim)
    if affine is None:
        return False
    scale, shift = affine
    with np.errstate(all="ignore"):
        new_weight = _scale_channels(layer, weight, scale).astype(weight.dtype)
        new_bias = (layer.attributes.get_float("beta", 1.0) * bias * scale + shift).astype(weight.dtype)
    if not (np.isfinite(new_weight).all() and np.isfinite(new_bias).all()):
        return False
    name = operand(layer, 1).name or "weight"
    set_constant(layer, 1, new_weight, name)
    set_constant(layer, 2, new_bias, f"{name.removesuffix('.weight')}.bias")
    layer.attributes.pop("beta", None)
    bypass(follower, layer.outputs[0])
    return True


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
    node: ir.Node, layer: ir.Node, channels: int, rank: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """What `node` does to each output channel of the layer, if that is all it does."""
    others = [constant(value) for value in node.inputs if value is not layer.outputs[0]]
    arrays = [array.astype(np.float64) for array in others if array is not None]
    if len(arrays) != len(others):
        return None
    if is_op(node, "BatchNormalization") and not node.attributes.get_int("training_mode", 0):
        if node.inputs[0] is not layer.outputs[0] or any(output.uses() for output in node.outputs[1:]):
            return None
        gamma, beta, mean, variance = arrays
        scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return scale, beta - mean * scale
    if is_op(node, "Mul", "Add") and layer.op_type != "Gemm":
        shape = (1,) * (rank - arrays[0].ndim) + arrays[0].shape
        if shape != (1, channels, *[1] * (rank - 2)):
            return None
        values = arrays[0].ravel()
        return (values, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), values)
    return None
