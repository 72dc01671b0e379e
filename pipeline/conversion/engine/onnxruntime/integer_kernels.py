"""Rewrites of a quantized graph that reach kernels which ONNX Runtime would not find by itself."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, add_ints, bypass, insert_before, set_constant
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.passes.attention.fusion import DOMAIN
from pipeline.conversion.graph.passes.quantized.encoding import DEQUANTIZE, QUANTIZE, Encoding, stored_type
from pipeline.conversion.graph.queries import (
    constant,
    input_of,
    is_float,
    is_lookup,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    producer,
    same_values,
)
from pipeline.conversion.precision.layers import Layer

INTEGER_PRODUCT = "MatMulIntegerToFloat"
BIAS_INPUT = 6
LARGEST_BIAS = 2**30  # steps, which leaves half of an int32 for the products


def unsigned_encoding(low: float, high: float) -> tuple[np.float32, np.uint8]:
    """The scale and zero point that spread uint8 over a range that holds zero."""
    scale = np.float32((high - low) / 255 or 1)
    return scale, np.uint8(np.rint(-low / scale))


def fuse_integer_products(model: ir.Model) -> int:
    """A quantized product and its bias become one operator, which adds the bias as it writes its result."""
    count = 0
    for node in nodes_of(model, "MatMul", "Gemm"):
        layer, bias = Layer(node), constant(input_of(node, 2))
        if not (found := _integer_operands(node)) or not layer.is_plain_product:
            continue
        x, weight, stored, encoding = found
        if stored.ndim != 2 or not encoding.scale.ndim or encoding.axis % 2 != layer.weight_axis:
            continue
        name, last = f"{node.outputs[0].name}{LAYOUT_MARK}product", node
        inputs = [each for index in range(3) for each in (input_of(x, index), input_of(weight, index))]
        inputs[-1] = inputs[-1] if encoding.zero_point.any() else None  # the kernel is faster with none
        fused = ir.node(INTEGER_PRODUCT, inputs, domain=DOMAIN, metadata_props=dict(node.metadata_props))
        node.prepend(fused)
        if layer.weight_axis == 0:
            set_constant(fused, 1, stored.T, f"{operand(weight).name}.T")
        if bias is None and (add := only_consumer(node.outputs[0])) and is_op(add, "Add"):
            added = constant(add.inputs[add.inputs[0] is node.outputs[0]])
            if added is not None and added.shape == operand(weight, 1).shape:
                bias, last = added, add
        if bias is not None:
            set_constant(fused, BIAS_INPUT, bias, f"{name}/bias")
        result, old = fused.outputs[0], last.outputs[0]
        result.name, result.type, result.shape = old.name, old.type, old.shape
        bypass(last, result)
        model.opset_imports.setdefault(DOMAIN, 1)
        count += 1
    return count


def fuse_requantized_products(model: ir.Model) -> int:
    """A product whose result is quantized at once becomes a 1D convolution, which is a tenth faster."""
    count = 0
    for node in nodes_of(model, QUANTIZE):
        product, result = operand(node).producer(), Encoding.of(node)
        if not product or product.op_type != INTEGER_PRODUCT or only_consumer(operand(node)) is not node:
            continue
        weight, x_scale, weight_scale, x_zero = map(constant, product.inputs[1:5])
        if (
            weight is None
            or x_scale is None
            or weight_scale is None
            or x_zero is None
            or not result
            or not input_of(node, 2)
        ):
            continue
        is_signed = weight.dtype == np.int8 and input_of(product, 5) is None and weight_scale.ndim == 1
        is_sequence = len(operand(node).shape or ()) == 3 and weight.ndim == 2
        if not is_signed or not is_sequence or result.scale.ndim or result.zero_point.dtype != np.uint8:
            continue
        bias = constant(input_of(product, BIAS_INPUT))
        steps = np.rint((0 if bias is None else bias) / (x_scale.astype(np.float64) * weight_scale))
        if (bias is None and input_of(product, BIAS_INPUT)) or not (np.abs(steps) < LARGEST_BIAS).all():
            continue
        name = f"{operand(product, 1).name}{LAYOUT_MARK}kernel"
        parts = weight.T[:, :, None], weight_scale, np.zeros(len(steps), np.int8), steps.astype(np.int32)
        *kernel, offsets = (add_constant(node, name, np.ascontiguousarray(part)) for part in parts)
        inputs = [*product.inputs[0:5:2], *kernel, operand(node, 1), operand(node, 2), offsets]
        fused = insert_before(node, "QLinearConv", inputs, node.outputs[0].name or "", channels_last=1)
        fused.producer().domain = DOMAIN  # type: ignore[union-attr]
        bypass(node, fused)
        count += 1
    return count


def pad_colour_channels(model: ir.Model) -> int:
    """The fast integer convolution reads channels in fours, so an image gets a fourth, weighted zero."""
    count = 0
    for node in nodes_of(model, "Conv"):
        if not (found := _integer_operands(node)):
            continue
        x, weight, stored, encoding = found
        # Where patches do not overlap, the plain kernel copies nothing twice and is as fast.
        overlaps = stored.shape[-1] > node.attributes.get_ints("strides", [1])[-1]
        is_signed = stored.dtype == np.int8 and not encoding.zero_point.any()
        is_alone = only_consumer(x.outputs[0]) is node and only_consumer(weight.outputs[0]) is node
        if stored.shape[1] == 3 and Layer(node).groups == 1 and overlaps and is_alone and is_signed:
            name = f"{operand(x).name}{LAYOUT_MARK}padded"
            x.replace_input_with(
                0, insert_before(x, "Gather", [operand(x), add_ints(x, 0, 1, 2, 0)], name, axis=1)
            )
            set_constant(weight, 0, np.insert(stored, 3, 0, axis=1), f"{operand(weight).name}/padded")
            x.outputs[0].shape = weight.outputs[0].shape = None
            count += 1
    return count


def look_up_before_dequantizing(model: ir.Model) -> int:
    """As it is written, a quantized table would be widened whole on every call."""
    count = 0
    for node in filter(is_lookup, nodes_of(model, "Gather")):
        table = producer(node.inputs[0], DEQUANTIZE)
        encoding = table and Encoding.of(table)
        if not table or not encoding or encoding.zero_point.any() or not is_float(node.outputs[0]):
            continue
        if (stored := constant(table.inputs[0])) is None or not encoding.scale.ndim or encoding.axis:
            continue
        name, indices, result = f"{node.outputs[0].name}{LAYOUT_MARK}", operand(node, 1), node.outputs[0]
        steps = insert_before(node, "Gather", [operand(table), indices], f"{name}steps")
        steps = insert_before(node, "Cast", [steps], f"{name}wide", result.dtype, to=ir.DataType.FLOAT.value)
        scales = add_constant(
            node, f"{operand(table, 1).name}/column", encoding.along(encoding.scale, stored.ndim)
        )
        scales = insert_before(node, "Gather", [scales, indices], f"{name}scales")
        rows = insert_before(node, "Mul", [steps, scales], result.name or "")
        rows.shape = result.shape
        bypass(node, rows)
        count += 1
    return count


def share_repeated_weights(model: ir.Model) -> int:
    """A layer that runs many times, as a cell in an unrolled loop does, has its 8-bit weights stored once."""
    kept: dict[tuple, list[tuple[ir.Value, np.ndarray]]] = {}
    count = 0
    for weight in model.graph.initializers.values():
        is_8_bit = weight.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and len(weight.shape or ()) > 1
        if is_8_bit and not weight.is_graph_output() and (array := constant(weight)) is not None:
            alike = kept.setdefault(array.shape, [])
            if first := next((value for value, other in alike if same_values(other, array)), None):
                weight.replace_all_uses_with(first)
                count += 1
            else:
                alike.append((weight, array))
    return count


def _integer_operands(node: ir.Node) -> tuple[ir.Node, ir.Node, np.ndarray, Encoding] | None:
    """For a layer that takes uint8 with one scale, and 8-bit weights: both DQ nodes, and those weights."""
    x, weight = (producer(value, DEQUANTIZE) for value in node.inputs[:2])
    if not x or not weight or not is_float(node.outputs[0]) or len(operand(x, 1).shape or ()):
        return None
    stored, encoding = constant(weight.inputs[0]), Encoding.of(weight)
    if stored is None or not encoding or stored.itemsize > 1 or stored_type(x) != ir.DataType.UINT8:
        return None
    return x, weight, stored, encoding
