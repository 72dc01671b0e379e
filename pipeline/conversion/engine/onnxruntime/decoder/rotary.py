"""Replacing the seven nodes that turn a decoder's queries or keys by RotaryEmbedding."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.onnxruntime.decoder.interface import decoder_inputs
from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import add_constant, add_ints, bypass, insert_before
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.passes.attention.fusion import (
    DOMAIN,
    SWAP_HEADS_AND_LENGTH,
    merge_heads,
    transposed,
)
from pipeline.conversion.graph.queries import constant, is_float, is_op, nodes_of, operand, producer, scalar


class _Rotation(NamedTuple):
    """x * cos + concat(-x[half:], x[:half]) * sin, on [batch, heads, length, width]."""

    x: ir.Value
    cos: ir.Value
    sin: ir.Value
    heads: int
    width: int


def fuse_rotary(model: ir.Model) -> int:
    """The graph still computes the angles of each call, so any scaling of the positions stays as it was."""
    if not decoder_inputs(model):
        return 0
    tables: dict[tuple[ir.Value, ir.Value], list[ir.Value]] = {}
    count = 0
    for add in nodes_of(model, "Add"):
        if add.graph is model.graph and (rotation := _match(add)):
            if (angles := (rotation.cos, rotation.sin)) not in tables:
                tables[angles] = _as_tables(add, rotation)
            _fuse(add, rotation, tables[angles])
            model.opset_imports.setdefault(DOMAIN, 1)
            count += 1
    return count


def _match(add: ir.Node) -> _Rotation | None:
    straight, crossed = (producer(value, "Mul") for value in add.inputs)
    swapped = crossed and producer(crossed.inputs[0], "Concat")
    if not straight or not crossed or not swapped or not _joins_two_along_width(swapped):
        return None
    x, cos, sin = operand(straight), operand(straight, 1), operand(crossed, 1)
    negated = producer(swapped.inputs[0], "Neg")
    match dims_of(x):
        case [batch, int(heads), length, int(width)] if negated and is_float(x) and width % 2 == 0:
            halves = _columns(operand(swapped, 1), x, width), _columns(operand(negated), x, width)
            are_angles = all(dims_of(v) == [batch, 1, length, width] and _repeats_half(v) for v in (cos, sin))
            if are_angles and halves == (range(width // 2), range(width // 2, width)):
                return _Rotation(x, cos, sin, heads, width)
    return None


def _joins_two_along_width(concat: ir.Node) -> bool:
    last = len(concat.outputs[0].shape or ()) - 1
    return len(concat.inputs) == 2 and concat.attributes.get_int("axis") in (-1, last)


def _columns(part: ir.Value, whole: ir.Value, width: int) -> range | None:
    """Those of the whole's last axis that the part is a slice of."""
    node = producer(part, "Slice")
    bounds = [constant(value) for value in node.inputs[1:]] if node and node.inputs[0] is whole else []
    match [None if array is None else array.tolist() for array in bounds]:
        case [[start], [end], [3 | -1], *step] if step in ([], [[1]]):
            return range(width)[start:end]
    return None


def _repeats_half(value: ir.Value) -> bool:
    """Whether the second half of the last axis equals the first. It is over one wide."""
    node = value.producer()
    if node is None:
        return False
    if is_op(node, "Cos", "Sin", "Unsqueeze") or (is_op(node, "Mul") and scalar(node.inputs[1]) is not None):
        return _repeats_half(operand(node))
    return is_op(node, "Concat") and _joins_two_along_width(node) and node.inputs[0] is node.inputs[1]


def _as_tables(anchor: ir.Node, rotation: _Rotation) -> list[ir.Value]:
    """The operator looks angles up by position. Here each token of the call has a row of its own."""

    def apply(
        op_type: str, *inputs: ir.Value, dtype: ir.DataType | None = None, **attributes: Any
    ) -> ir.Value:
        result = insert_before(
            anchor, op_type, inputs, f"{inputs[0].name}{LAYOUT_MARK}{op_type}", **attributes
        )
        result.dtype = dtype or result.dtype  # type: ignore[assignment]
        return result

    half, int64 = rotation.width // 2, ir.DataType.INT64
    bounds = [add_ints(anchor, bound) for bound in (0, half, 3)]
    cos, sin = (
        apply("Reshape", apply("Slice", angles, *bounds), add_ints(anchor, -1, half))
        for angles in (rotation.cos, rotation.sin)
    )
    shape = apply("Gather", apply("Shape", rotation.cos, dtype=int64), add_ints(anchor, 0, 2))
    zero, one = (add_constant(anchor, f"int_{number}", np.int64(number)) for number in (0, 1))
    rows = apply("Range", zero, apply("ReduceProd", shape, keepdims=0), one)
    return [apply("Reshape", rows, shape), cos, sin]


def _fuse(add: ir.Node, rotation: _Rotation, tables: list[ir.Value]) -> None:
    """The result is split into heads as before. Fusing the attention then takes that back."""
    merged, name = merge_heads(add, rotation.x), f"{add.outputs[0].name}{LAYOUT_MARK}"
    assert merged.shape is not None
    turned = insert_before(add, "RotaryEmbedding", [merged, *tables], f"{name}merged", ir.DataType.FLOAT)
    turned.producer().domain = DOMAIN  # type: ignore[union-attr]
    sizes = rotation.heads, rotation.width
    split = insert_before(add, "Reshape", [turned, add_ints(add, 0, 0, *sizes)], f"{name}split")
    split.shape = ir.Shape([*merged.shape[:2], *sizes])
    bypass(add, transposed(add, split, SWAP_HEADS_AND_LENGTH))
