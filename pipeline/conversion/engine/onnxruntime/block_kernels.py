"""Weights in blocks, for the kernels that read them packed: MatMulNBits and GatherBlockQuantized.

ONNX Runtime finds the first by itself, but not where weights are shared, as a table and its tied head are.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, add_ints, bypass, insert_before
from pipeline.conversion.graph.passes.attention.fusion import DOMAIN
from pipeline.conversion.graph.queries import (
    constant,
    constant_tensor,
    input_of,
    is_float,
    is_lookup,
    nodes_of,
    operand,
    permutation,
    producer,
)

PRODUCT = "MatMulNBits"
_INT8_COMPUTE = 4  # the accuracy level at which each block of the input is rounded to 8 bits
_BLOCK_SIZES = (16, 32, 64, 128, 256)


class _Blocks(NamedTuple):
    """A stored matrix, whose blocks run along `axis`."""

    steps: ir.Value
    scales: ir.Value
    axis: int
    size: int
    bits: int


def fuse_block_weights(model: ir.Model) -> int:
    pack, count = cache(_pack), 0
    for node in nodes_of(model, "MatMul", "Gemm", "Gather"):
        if node.graph is not model.graph:
            continue
        if is_lookup(node) and (blocks := _blocks_along(operand(node), 1)):
            _look_up(node, blocks, *pack(blocks))
        elif _is_plain_product(node) and (blocks := _blocks_along(operand(node, 1), 0)):
            _multiply(node, blocks, *pack(blocks))
        else:
            continue
        model.opset_imports.setdefault(DOMAIN, 1)
        count += 1
    return count


def compute_steps_with_scales(model: ir.Model) -> int:
    """Where a product's scales are computed, its steps are too, so that both are folded or neither is.

    With graph optimization off, the kernel would pack stored steps without their scales, and give zeros.
    """
    products = (node for node in model.graph if (node.domain, node.op_type) == (DOMAIN, PRODUCT))
    nodes = [node for node in products if operand(node, 1).is_initializer() and operand(node, 2).producer()]
    for node in nodes:
        steps = operand(node, 1)
        same = insert_before(node, "Reshape", [steps, add_ints(node, 0, 0, -1)], f"{steps.name}/computed")
        node.replace_input_with(1, same)
    return len(nodes)


def _is_plain_product(node: ir.Node) -> bool:
    if node.op_type != "Gemm":
        return node.op_type == "MatMul"
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    bias, columns = input_of(node, 2), list(operand(node, 1).shape or ())[1:]
    has_plain_bias = bias is None or (bias.shape is not None and list(bias.shape) == columns)
    return has_plain_bias and all(plain[name] == given.value for name, given in node.attributes.items())


def _blocks_along(matrix: ir.Value, axis: int) -> _Blocks | None:
    if len(matrix.shape or ()) != 2:
        return None
    source, order = permutation(matrix)
    node = producer(source, "DequantizeLinear")
    if node is None or input_of(node, 2) is not None or not is_float(node.inputs[1]):
        return None
    steps, size = constant_tensor(node.inputs[0]), node.attributes.get_int("block_size", 0)
    if steps is None or constant_tensor(node.inputs[1]) is None or size not in _BLOCK_SIZES:
        return None
    is_whole = (
        node.attributes.get_int("axis", 1) % 2 == order[axis] and not steps.shape.numpy()[order[axis]] % size
    )
    if not is_whole or steps.dtype not in (ir.DataType.INT4, ir.DataType.INT8):
        return None
    return _Blocks(operand(node), operand(node, 1), order[axis], size, steps.dtype.bitwidth)


def _pack(blocks: _Blocks) -> tuple[ir.Value, ir.Value]:
    """Unsigned steps as [rows, blocks, bytes], with the earlier of two in the low bits, and their scales."""
    steps, scales, graph = constant(blocks.steps), constant(blocks.scales), blocks.steps.graph
    assert steps is not None and scales is not None and graph is not None
    steps = steps.astype(np.int8).view(np.uint8) + np.uint8(1 << blocks.bits - 1)
    if blocks.axis == 0:
        steps, scales = steps.T, scales.T
    if blocks.bits == 4:
        steps = steps[:, ::2] | steps[:, 1::2] << 4
    packed = np.ascontiguousarray(steps).reshape(*scales.shape, -1)
    return (
        add_constant(graph, f"{blocks.steps.name}/packed", packed),
        add_constant(graph, f"{blocks.scales.name}/packed", np.ascontiguousarray(scales)),
    )


def _multiply(node: ir.Node, blocks: _Blocks, packed: ir.Value, scales: ir.Value) -> None:
    assert scales.shape is not None
    columns, count = scales.shape.numpy()
    bias = [None, None, bias] if (bias := input_of(node, 2)) else []
    inputs = [operand(node), packed, scales, *bias]
    _replace(node, PRODUCT, inputs, blocks, K=count * blocks.size, N=columns, accuracy_level=_INT8_COMPUTE)


def _look_up(node: ir.Node, blocks: _Blocks, packed: ir.Value, scales: ir.Value) -> None:
    rows = insert_before(node, "Reshape", [packed, add_ints(node, 0, -1)], f"{packed.name}/rows")
    inputs = [rows, operand(node, 1), scales]
    _replace(node, "GatherBlockQuantized", inputs, blocks, gather_axis=0, quantize_axis=1)


def _replace(
    node: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    blocks: _Blocks,
    **attributes: int,
) -> None:
    old, attributes = node.outputs[0], attributes | {"bits": blocks.bits, "block_size": blocks.size}
    new = insert_before(node, op_type, inputs, old.name or "", **attributes)
    new.producer().domain = DOMAIN  # type: ignore[union-attr]
    new.type, new.shape = ir.TensorType(ir.DataType.FLOAT), old.shape
    bypass(node, new)
