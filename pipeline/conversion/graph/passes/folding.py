"""Computing ahead of time what does not depend on the inputs."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from pipeline.conversion.graph.edit import add_constant, bypass
from pipeline.conversion.graph.queries import constant, input_of, is_float, is_op, name_of, nodes_of, operand

# What parametrized weights (weight norm, LoRA merges, masks) are made of. numpy computes these quickly at
# any size, whereas ONNX's reference code for an operator such as Resize or Conv takes minutes.
_CHEAP_OPS = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Max", "Min", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub"),
    *("Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze", "Where"),
    *("Concat", "MatMul", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"),
)


def fold_weight_transposes(model: ir.Model) -> int:
    """Store each Linear's weight the way MatMul reads it, even where it is tied to an embedding table."""
    transposed: dict[tuple[ir.Graph | None, ir.Value, tuple[int, ...]], ir.Value] = {}
    count = 0
    for node in nodes_of(model, "Transpose"):
        weight = operand(node)
        array = constant(weight)
        if array is None:
            continue
        order = tuple(node.attributes.get_ints("perm") or reversed(range(array.ndim)))
        key = (node.graph, weight, order)
        if key not in transposed:
            # A view of the mapped file: the copy is made when the graph is saved, one weight at a time.
            transposed[key] = add_constant(node, f"{weight.name}.T", array.transpose(order))
        bypass(node, transposed[key])
        count += 1
    return count


def fold_constants(model: ir.Model) -> int:
    """Replace nodes whose result is known by initializers. Q/DQ, and whatever would grow large, stay."""
    before = set(model.graph.all_nodes())
    for weight in list(model.graph.initializers.values()):
        _fold_pieces(model.graph, weight)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return len(before.difference(model.graph.all_nodes()))


def _fold_pieces(graph: ir.Graph, weight: ir.Value) -> None:
    """Such as an LSTM's gates. onnxscript sees one piece at a time, and takes a large one for growth."""
    cuts = weight.consumers()
    is_only_cut = cuts and all(is_op(node, "Slice", "Split") and node.graph is graph for node in cuts)
    if not is_only_cut or not is_float(weight) or (array := constant(weight)) is None:
        return
    pieces = [pair for node in cuts for pair in zip(node.outputs, _cut(node, array), strict=False)]
    is_known = len(pieces) == sum(len(node.outputs) for node in cuts)
    is_inner = not any(value.is_graph_output() for value, _ in pieces)
    if is_known and is_inner and sum(piece.size for _, piece in pieces) <= array.size:
        for value, piece in pieces:
            value.replace_all_uses_with(add_constant(graph, name_of(value), piece))
        graph.remove(cuts, safe=True)


def _cut(node: ir.Node, array: np.ndarray) -> list[np.ndarray]:
    """The results of a Split, or of a Slice that skips nothing. Empty while they are not known yet."""
    if is_op(node, "Split"):
        axis = node.attributes.get_int("axis", 0)
        sizes = [value.shape[axis] if value.shape else None for value in node.outputs]
        known = [size for size in sizes if isinstance(size, int)]
        return np.split(array, np.cumsum(known[:-1], dtype=int), axis) if known == sizes else []
    starts, ends, axes, steps = (constant(input_of(node, index)) for index in range(1, 5))
    is_dense = input_of(node, 4) is None or (steps is not None and (steps == 1).all())
    if starts is None or ends is None or axes is None or not is_dense:
        return []
    index = [slice(None)] * array.ndim
    for axis, start, end in zip(axes, starts, ends, strict=True):
        index[axis] = slice(start, end)
    return [array[tuple(index)]]


def _should_fold(node: ir.Node) -> bool | None:
    """None leaves it to onnxscript, which folds what is small."""
    is_zero_point = is_op(node, "ConstantOfShape") and any(
        is_op(reader, "Cast", "DequantizeLinear") for reader in node.successors()
    )
    return True if is_zero_point or is_op(node, *_CHEAP_OPS) else None
