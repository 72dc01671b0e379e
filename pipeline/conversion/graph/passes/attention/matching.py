"""Finding softmax(scale * Q Kᵀ + mask) V in a graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.queries import is_op, nodes_of, only_consumer, operand, producer, scalar

# A score that is filled with this or less is masked out.
_MASKING_FILL = -1e9
_MAX_SCORE_STEPS = 6

ScoreStep = tuple[ir.Node, int]  # a node, and the position of the scores among its inputs


@dataclass(frozen=True)
class Block:
    """Tensors are [batch, heads, length, width], or [batch, length, width] for a single head."""

    query: ir.Value
    transposed_key: ir.Value
    value: ir.Value
    scale: float
    masking: tuple[ScoreStep, ...]  # what happens to the scores from the first mask on
    result: ir.Node  # the product with the values
    heads: int


def find_blocks(model: ir.Model) -> Iterator[Block]:
    """Those whose scores and probabilities nothing else reads, and whose heads have static sizes."""
    return filter(None, map(_match, nodes_of(model, "Softmax")))


def without_scale(value: ir.Value) -> tuple[ir.Value, float]:
    """The tensor before any multiplications by a constant, and their product."""
    scale = 1.0
    while (node := value.producer()) and (scaling := _scaling(node)):
        value, scale = operand(node, scaling[0]), scale * scaling[1]
    return value, scale


def _match(softmax: ir.Node) -> Block | None:
    result = only_consumer(softmax.outputs[0])
    if result is None or not is_op(result, "MatMul") or result.inputs[0] is not softmax.outputs[0]:
        return None
    found = _trace_scores(operand(softmax), _MAX_SCORE_STEPS)
    if found is None or result.graph is not found[0].graph:
        return None
    product, steps = found
    query, query_scale = without_scale(operand(product))
    key, key_scale = without_scale(operand(product, 1))
    heads = _head_count(query, key, operand(result, 1))
    if heads is None or softmax.attributes.get_int("axis", -1) not in (-1, len(query.shape or ()) - 1):
        return None
    factors = [_scaling(node) for node, _ in steps]
    scale = query_scale * key_scale * math.prod(factor[1] for factor in factors if factor)
    first_mask = factors.index(None) if None in factors else len(steps)
    return Block(query, key, operand(result, 1), scale, tuple(steps[first_mask:]), result, heads)


def _trace_scores(value: ir.Value, depth: int) -> tuple[ir.Node, list[ScoreStep]] | None:
    """The product of queries and keys behind `value`, and the steps from there."""
    node = value.producer()
    if node is None or only_consumer(value) is None or not depth:
        return None
    if is_op(node, "MatMul"):
        return node, []
    for position in _score_positions(node):
        if found := _trace_scores(operand(node, position), depth - 1):
            return found[0], [*found[1], (node, position)]
    return None


def _score_positions(node: ir.Node) -> list[int]:
    if scaling := _scaling(node):
        return [scaling[0]]
    if is_op(node, "Where"):
        return [scores for scores in (1, 2) if (scalar(node.inputs[3 - scores]) or 0) <= _MASKING_FILL]
    return [0, 1] if is_op(node, "Add") else []


def _scaling(node: ir.Node) -> tuple[int, float] | None:
    """For a node that scales a tensor by a positive constant: the tensor's position, and the factor."""
    if not is_op(node, "Mul", "Div"):
        return None
    for position in (0, 1) if node.op_type == "Mul" else (0,):
        other = operand(node, 1 - position)
        factor = scalar(other)
        if factor is not None and 0 < factor < math.inf and len(other.shape or ()) <= 1:
            return position, factor if node.op_type == "Mul" else 1 / factor
    return None


def _head_count(query: ir.Value, transposed_key: ir.Value, value: ir.Value) -> int | None:
    """None where MatMul would broadcast one operand over the others' batch or heads."""
    shapes = [dims_of(tensor) or [] for tensor in (query, transposed_key, value)]
    if {len(shape) for shape in shapes} not in ({3}, {4}):
        return None
    if query.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return None
    # Products that were trained in 8 bits are left as they are, for the integer kernels.
    if any(producer(tensor, "DequantizeLinear") for tensor in (query, transposed_key, value)):
        return None
    heads, *others = {shape[1] if len(shape) == 4 else 1 for shape in shapes}
    widths_are_static = isinstance(shapes[0][-1], int) and isinstance(shapes[2][-1], int)
    if others or not widths_are_static or len({shape[0] == 1 for shape in shapes}) > 1:
        return None
    return heads if isinstance(heads, int) else None
