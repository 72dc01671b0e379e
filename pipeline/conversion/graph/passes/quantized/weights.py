"""The constants of a quantized graph."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, bypass, set_constant
from pipeline.conversion.graph.passes.quantized.encoding import (
    DEQUANTIZE,
    QUANTIZE,
    WEIGHTED,
    Encoding,
    stored_type,
)
from pipeline.conversion.graph.queries import constant, is_op, nodes_of, only_consumer, operand


def store_quantized_weights(model: ir.Model) -> int:
    """Keep fake-quantized weights as the integers that they stand for, laid out as their layer reads them."""
    count = 0
    for node, weight, encoding in _on_constants(model, QUANTIZE):
        if encoding.zero_point.dtype in (np.int8, np.uint8):
            limits = np.iinfo(encoding.zero_point.dtype)
            steps = np.rint(weight / encoding.along(encoding.scale, weight.ndim))
            stored = np.clip(steps + encoding.along(encoding.zero_point, weight.ndim), limits.min, limits.max)
            name = f"{operand(node).name}/quantized"
            bypass(node, add_constant(node, name, stored.astype(encoding.zero_point.dtype)))
            count += 1
    for node, stored, encoding in _on_constants(model, DEQUANTIZE):
        transpose = only_consumer(node.outputs[0])
        if transpose and is_op(transpose, "Transpose"):
            order = list(transpose.attributes.get_ints("perm") or range(stored.ndim)[::-1])
            set_constant(node, 0, stored.transpose(order), f"{operand(node).name}.T")
            replace(encoding, axis=order.index(encoding.axis % stored.ndim)).write(node)
            node.outputs[0].shape = operand(node).shape
            bypass(transpose, node.outputs[0])
            count += 1
    return count


def restore_float_biases(model: ir.Model) -> int:
    """Dequantize each constant that is not a layer's weight: TensorRT wants its biases in float."""
    count = 0
    for node, stored, encoding in _on_constants(model, DEQUANTIZE):
        is_weight = any(is_op(reader, *WEIGHTED) and index < 2 for reader, index in node.outputs[0].uses())
        if stored.dtype == np.int32 or not is_weight:
            real = encoding.steps(stored) * encoding.along(encoding.scale, stored.ndim)
            bypass(node, add_constant(node, f"{operand(node).name}/float", real.astype(encoding.scale.dtype)))
            count += 1
    return count


def make_weights_symmetric(model: ir.Model) -> int:
    """As int8 around zero. A channel is rounded again only if it does not fit as it is."""
    count = 0
    for node, stored, encoding in _on_constants(model, DEQUANTIZE):
        if stored.dtype == np.int32:
            continue
        steps = encoding.steps(stored)
        within = tuple(
            a for a in range(stored.ndim) if not encoding.scale.ndim or a != encoding.axis % stored.ndim
        )
        stretch = np.maximum(1, np.maximum(steps.max(within) / 127, steps.min(within) / -128))
        symmetric = np.rint(steps / encoding.along(stretch, stored.ndim)).astype(np.int8)
        set_constant(node, 0, symmetric, f"{operand(node).name}/symmetric")
        scale = (encoding.scale * stretch).astype(encoding.scale.dtype)
        Encoding(scale, np.zeros(scale.shape, np.int8), encoding.axis % max(stored.ndim, 1)).write(node)
        count += 1
    return count


def make_weights_unsigned(model: ir.Model) -> int:
    """The same values as uint8: on x86 without VNNI, ONNX Runtime's uint8 by int8 products saturate."""
    if not any(stored_type(node) == ir.DataType.UINT8 for node in nodes_of(model, QUANTIZE)):
        return 0
    count = 0
    for node, stored, _ in _on_constants(model, DEQUANTIZE):
        if stored.dtype == np.int8 and any(is_op(layer, *WEIGHTED) for layer in node.successors()):
            store_unsigned(node)
            count += 1
    return count


def store_unsigned(dequantize: ir.Node) -> None:
    """For a node that reads an int8 constant."""
    stored, encoding = constant(dequantize.inputs[0]), Encoding.of(dequantize)
    assert stored is not None and encoding
    stored, zero_point = (signed.view(np.uint8) ^ np.uint8(128) for signed in (stored, encoding.zero_point))
    set_constant(dequantize, 0, stored, f"{operand(dequantize).name}/unsigned")
    replace(encoding, zero_point=zero_point).write(dequantize)


def _on_constants(model: ir.Model, op_type: str) -> Iterator[tuple[ir.Node, np.ndarray, Encoding]]:
    for node in nodes_of(model, op_type):
        if (array := constant(node.inputs[0])) is not None and (encoding := Encoding.of(node)):
            yield node, array, encoding
