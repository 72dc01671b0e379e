"""Removing work that changes nothing."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter
from onnxscript.rewriter.rules import common as rules

from pipeline.conversion.graph.dims import dims_of, listed_dims
from pipeline.conversion.graph.edit import add_constant, add_ints, bypass
from pipeline.conversion.graph.queries import (
    constant,
    input_of,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    producer,
)

# onnxscript's defaults, less those that can change results. Its `x + 0` also matches an epsilon such as
# 1e-12. It drops the Reshapes around a MatMul without looking at what they do, takes a ScatterND that adds
# for one that assigns, and merges clips whose ranges do not meet.
_RULES = rewriter.RewriteRuleSet([
    rules.cast_constant_of_shape_rule, rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule, rules.collapse_slice2_rule, rules.materialize_reshape_shape_rule,
    rules.min_min_rule, rules.max_max_rule, rules.min_max_rule, rules.max_min_rule, rules.cast_cast_rule,
    rules.no_op_cast_rule, rules.no_op_expand_rule, rules.flatten_to_reshape_rule, rules.reshape_reshape_rule,
    rules.slice_split_rule, rules.no_op_transpose_rule, rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule, rules.squeeze_reshape_1d_rule, rules.no_op_dynamic_scatter_nd_rule,
    rules.normalize_pad_format_conv_rule, rules.normalize_pad_format_conv_integer_rule,
    rules.fuse_pad_into_conv_rule, rules.fuse_pad_into_conv_integer_rule,
    rules.remove_optional_bias_from_conv_rule, rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_qlinear_conv_rule, rules.remove_optional_bias_from_gemm_rule,
])  # fmt: skip
# The rule for halves tries every pair of slices, and rotary positions make four in each layer.
_RULES_BUT_HALVES = rewriter.RewriteRuleSet([rule for rule in _RULES if rule is not rules.slice_split_rule])
# The operand that leaves the other as it is, and the positions where it may stand.
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}
# Enough for shapes, axes and scalars. Biases that happen to be equal stay apart, each under its own name.
_MAX_MERGED_VALUES = 8


def simplify(model: ir.Model) -> int:
    """Merge chains of casts, reshapes and transposes, and drop operations that do nothing."""
    count = drop_neutral_arithmetic(model) + _unflatten_softmax(model) + _copy_kept_dims(model)
    count += (_RULES if _may_have_halves(model) else _RULES_BUT_HALVES).apply_to_model(model)
    _restore_displaced_constants(model)
    return count


def merge_duplicates(model: ir.Model) -> int:
    """Keep one of each set of equal small constants, and of nodes that compute the same thing."""
    before = len(model.graph) + len(model.graph.initializers)
    common.DeduplicateInitializersPass(size_limit=_MAX_MERGED_VALUES)(model)
    common.CommonSubexpressionEliminationPass()(model)
    return before - len(model.graph) - len(model.graph.initializers)


def _may_have_halves(model: ir.Model) -> bool:
    """Whether a slice ends exactly at its tensor's last size, as the second of two halves does."""
    return any(
        (ends := constant(input_of(node, 2))) is not None
        and ends.tolist() == (dims_of(operand(node)) or [])[-1:]
        for node in nodes_of(model, "Slice")
    )


def _restore_displaced_constants(model: ir.Model) -> None:
    """A rule names a new constant after its input, so a second match on that input displaces the first's."""
    for node in model.graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value and value.const_value is not None and not (value.producer() or value.is_initializer()):
                node.replace_input_with(
                    index, add_constant(node, value.name or "", value.const_value.numpy())
                )


def drop_neutral_arithmetic(model: ir.Model) -> int:
    """Such as `x + 0`. A mask of zeros can go only once its shape is known, so this also runs last."""
    count = 0
    for node in nodes_of(model, *_NEUTRAL):
        neutral, positions = _NEUTRAL[node.op_type]
        for position in positions:
            kept, other = operand(node, 1 - position), operand(node, position)
            is_scalar = other.shape is not None and not len(other.shape)
            keeps_shape = is_scalar or (
                dims_of(kept) is not None and dims_of(kept) == dims_of(node.outputs[0])
            )
            if keeps_shape and _only_value(other) == neutral:
                bypass(node, kept)
                count += 1
                break
    return count


def _only_value(value: ir.Value) -> float | None:
    """What every element is, whatever the shape. Such is the mask of a model that has nothing to mask."""
    if node := producer(value, "Expand", "ReduceMax"):
        return _only_value(operand(node))
    if (node := producer(value, "Where")) and (condition := _only_value(operand(node))) is not None:
        return _only_value(operand(node, 1 if condition else 2))
    if node := producer(value, "Greater"):
        left, right = (_only_value(operand(node, index)) for index in (0, 1))
        return None if left is None or right is None else left > right
    array = constant(value)
    # A bias of zeros stays: it is a weight, which the next fine-tune will have changed.
    is_uniform = array is not None and array.size and (array.ndim == 0 or array.dtype == bool)
    return array.flat[0].item() if array is not None and is_uniform and array.min() == array.max() else None


def _copy_kept_dims(model: ir.Model) -> int:
    """`x.view(*x.shape[:2], 12, 64)` as [0, 0, 12, 64], which shape inference can see through."""
    count = 0
    for node in nodes_of(model, "Reshape"):
        if constant(node.inputs[1]) is not None or node.attributes.get_int("allowzero"):
            continue
        asked, own = listed_dims(operand(node, 1)) or [], dims_of(operand(node)) or []
        kept = [0 if own[axis : axis + 1] == [dim] else dim for axis, dim in enumerate(asked)]
        sizes = [size for size in kept if isinstance(size, int)]
        if sizes and len(sizes) == len(asked):
            node.replace_input_with(1, add_ints(node, *sizes))
            count += 1
    return count


def _unflatten_softmax(model: ir.Model) -> int:
    """Raising the opset wraps a Softmax in Flatten and Reshape, even where it runs over the last axis."""
    count = 0
    for softmax in nodes_of(model, "Softmax"):
        flatten, restore = producer(softmax.inputs[0], "Flatten"), only_consumer(softmax.outputs[0])
        if not flatten or not restore or not is_op(restore, "Reshape"):
            continue
        dims = dims_of(operand(flatten))
        is_last_axis = dims and flatten.attributes.get_int("axis", 1) in (-1, len(dims) - 1)
        is_restored = listed_dims(operand(restore, 1)) == dims
        if is_last_axis and is_restored and softmax.attributes.get_int("axis", -1) in (-1, 1):
            softmax.replace_input_with(0, operand(flatten))
            softmax.attributes["axis"] = ir.AttrInt64("axis", -1)
            softmax.outputs[0].shape = operand(flatten).shape
            bypass(restore, softmax.outputs[0])
            count += 1
    return count
