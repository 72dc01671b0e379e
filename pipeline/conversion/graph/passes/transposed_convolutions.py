"""TensorRT's builder refuses a transposed convolution that is both strided and dilated."""

import math

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import add_constant, add_ints, insert_before
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.queries import constant, nodes_of, operand, producer


def spread_dilated_kernels(model: ir.Model) -> int:
    """Write the dilation into the kernel, as zeros between its taps."""
    count = 0
    for node in nodes_of(model, "ConvTranspose"):
        dilations = node.attributes.get_ints("dilations", ())
        shape = [size for size in dims_of(operand(node, 1)) or () if isinstance(size, int)]
        is_both = max(dilations, default=1) > 1 and max(node.attributes.get_ints("strides", (1,))) > 1
        if not is_both or len(shape) != 2 + len(dilations):
            continue
        kernel = [(size - 1) * step + 1 for size, step in zip(shape[2:], dilations, strict=True)]
        node.replace_input_with(1, _spread(node, shape, list(dilations), [*shape[:2], *kernel]))
        node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", kernel)
        del node.attributes["dilations"]
        count += 1
    return count


def _spread(layer: ir.Node, shape: list[int], dilations: list[int], new_shape: list[int]) -> ir.Value:
    weight = operand(layer, 1)
    name = f"{weight.name}{LAYOUT_MARK}spread"
    # Quantized weights are symmetric by now, so a stored zero is a real one.
    dequantizer = producer(weight, "DequantizeLinear")
    stored = constant(operand(dequantizer) if dequantizer else weight)
    if stored is None:
        return _spread_at_run_time(layer, weight, shape, dilations, name)
    spread = np.zeros(new_shape, stored.dtype)
    spread[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = stored
    if dequantizer is None:
        return add_constant(layer, name, spread)
    inputs = [add_constant(layer, f"{name}/stored", spread), *dequantizer.inputs[1:]]
    result = insert_before(layer, dequantizer.op_type, inputs, name, **dequantizer.attributes)
    result.type, result.shape = weight.type, ir.Shape(new_shape)
    return result


def _spread_at_run_time(
    layer: ir.Node, weight: ir.Value, shape: list[int], dilations: list[int], name: str
) -> ir.Value:
    """One axis at a time: pad each tap with zeros, join the taps again, and cut off the last one's zeros."""

    def apply(op_type: str, value: ir.Value, *lists: list[int]) -> ir.Value:
        return insert_before(layer, op_type, [value, *(add_ints(layer, *ints) for ints in lists)], name)

    for axis, step in enumerate(dilations, start=2):
        taps = apply("Reshape", weight, [math.prod(shape[: axis + 1]), 1, -1])
        padded = apply("Pad", taps, [0, 0, 0, 0, step - 1, 0])
        shape[axis] *= step
        joined = apply("Reshape", padded, shape)
        shape[axis] -= step - 1
        weight = apply("Slice", joined, [0], [shape[axis]], [axis])
    weight.shape = ir.Shape(shape)
    return weight
