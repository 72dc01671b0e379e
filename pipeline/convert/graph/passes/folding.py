"""Computing ahead of time what does not depend on the inputs."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from pipeline.convert.graph.edit import add_constant, bypass
from pipeline.convert.graph.queries import constant, is_op, nodes_of, operand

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
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return len(before.difference(model.graph.all_nodes()))


def _should_fold(node: ir.Node) -> bool | None:
    """None leaves it to onnxscript, which folds what is small."""
    is_zero_point = is_op(node, "ConstantOfShape") and any(
        is_op(reader, "Cast", "DequantizeLinear") for reader in node.successors()
    )
    return True if is_zero_point or is_op(node, *_CHEAP_OPS) else None
