"""Replacing a decoder's cache update, repeated heads and attention by GroupQueryAttention.

That operator writes only the new keys and values when the past and the present are one buffer.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.conversion.engine.onnxruntime.decoder.causality import hides_later_tokens
from pipeline.conversion.engine.onnxruntime.decoder.interface import DecoderInputs, decoder_inputs
from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import add_constant, add_ints, bypass, insert_before
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.passes.attention.fusion import DOMAIN, merge_heads, replace_result
from pipeline.conversion.graph.passes.attention.matching import Block, find_blocks, without_scale
from pipeline.conversion.graph.queries import (
    constant,
    is_float,
    is_op,
    only_consumer,
    operand,
    permutation,
    producer,
)
from pipeline.runtime.runners.shared_cache import SHARES_BUFFER

OPERATOR = "GroupQueryAttention"
_HEAD_SIZE_STEP = 8  # the operator takes only multiples of it
_LENGTH_AXIS = 2


class _Cached(NamedTuple):
    block: Block
    updates: tuple[ir.Node, ir.Node]  # the Concats of the keys and of the values
    mask: ir.Value
    zeroing: ir.Node | None  # the Mul that clears the result of a query that sees no key

    @property
    def kept(self) -> ir.Value | None:
        return operand(self.zeroing, 1) if self.zeroing else None


class _Lengths(NamedTuple):
    last_positions: ir.Value  # int32 [batch]
    total: ir.Value  # an int32 scalar
    past: ir.Value  # int64 [1]


def fuse_cached_attention(model: ir.Model) -> int:
    """Padding and sliding windows stay in the mask, which the operator takes as a bias."""
    if not (inputs := decoder_inputs(model)):
        return 0
    is_causal = cache(partial(hides_later_tokens, model))
    matches = (_match(block, inputs) for block in find_blocks(model))
    found = [each for each in matches if each and is_causal(each.mask, each.kept)]
    # Where layers share keys and values, one operator cannot stand for the update of both.
    updates = [each.updates for each in found]
    found = [each for each in found if updates.count(each.updates) == 1]
    if not found:
        return 0
    lengths = _lengths(model.graph[0], inputs)
    factors: dict[ir.Value, ir.Value] = {}
    for each in found:
        _fuse(each, lengths, factors)
    model.opset_imports.setdefault(DOMAIN, 1)
    _read_past_length_from_mask(inputs, lengths.past)
    model.graph.sort()
    return len(found)


def mark_shared_buffer(model: ir.Model) -> int:
    """Says in the graph's metadata that a past may be longer than its tokens, and be its own present."""
    inputs = decoder_inputs(model)
    if not inputs or not all(map(_is_updated_in_place, inputs.pasts)):
        return 0
    model.metadata_props[SHARES_BUFFER] = "true"
    return 1


def _is_updated_in_place(past: ir.Value) -> bool:
    uses = [use for use in past.uses() if _LENGTH_AXIS in _axes_read(use.node)]
    if len(uses) != 1 or uses[0].node.op_type != OPERATOR:
        return False
    present = uses[0].node.outputs[uses[0].idx - 2]
    return present.is_graph_output() and not present.uses()


def _axes_read(node: ir.Node) -> range:
    if not is_op(node, "Shape"):
        return range(4)
    return range(4)[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]


def _match(block: Block, inputs: DecoderInputs) -> _Cached | None:
    query = dims_of(block.query) or []
    transposed, order = permutation(block.transposed_key)
    if order != (0, 1, 3, 2) or not is_float(block.query) or [n.op_type for n, _ in block.masking] != ["Add"]:
        return None
    keys, values = _update(transposed, inputs), _update(block.value, inputs)
    if keys is None or values is None or keys is values:
        return None
    batch, _, new, width = query
    appended = dims_of(operand(keys, 1)) or []
    if appended != dims_of(operand(values, 1)) or appended[2:] != [new, width] or new != "new":
        return None
    add, position = block.masking[0]
    mask = operand(add, 1 - position)
    dims, total = dims_of(mask) or [], (dims_of(block.transposed_key) or [])[-1]
    if not isinstance(width, int) or width % _HEAD_SIZE_STEP or dims[2:] != [new, total]:
        return None
    mul = only_consumer(block.result.outputs[0])
    is_zeroing = (
        mul and is_op(mul, "Mul") and dims_of(operand(mul, 1)) in ([batch, 1, new, 1], [1, 1, new, 1])
    )
    return _Cached(block, (keys, values), mask, mul if is_zeroing else None)


def _update(value: ir.Value, inputs: DecoderInputs) -> ir.Node | None:
    """The Concat that appends to a past, behind any repetition of its heads."""
    concat = producer(_before_repeating(value), "Concat")
    if concat is None or concat.attributes.get_int("axis") not in (2, -2) or len(concat.inputs) != 2:
        return None
    has_heads = isinstance((dims_of(operand(concat, 1)) or [None, None])[1], int)
    return concat if has_heads and concat.inputs[0] in inputs.pasts else None


def _before_repeating(value: ir.Value) -> ir.Value:
    """Each head may be repeated for the queries that share it, with the copies side by side."""
    reshape = producer(value, "Reshape")
    expand = reshape and producer(reshape.inputs[0], "Expand")
    unsqueeze = expand and producer(expand.inputs[0], "Unsqueeze")
    if not expand or not unsqueeze or not np.array_equal(constant(unsqueeze.inputs[1]), [2]):  # type: ignore[arg-type]
        return value
    match dims_of(operand(unsqueeze)), dims_of(expand.outputs[0]), dims_of(value):
        case [batch, int(heads), _, width], [_, _, int(copies), _, _], [
            batch_after,
            heads_after,
            _,
            width_after,
        ]:
            if (batch_after, heads_after, width_after) == (batch, heads * copies, width):
                return operand(unsqueeze)
    return value


def _lengths(first: ir.Node, inputs: DecoderInputs) -> _Lengths:
    def apply(op_type: str, name: str, dtype: ir.DataType, *values: ir.Value, **attributes: int) -> ir.Value:
        result = insert_before(first, op_type, values, f"lengths/{name}", **attributes)
        result.dtype = dtype
        return result

    int32, int64 = ir.DataType.INT32, ir.DataType.INT64
    total = apply("Shape", "total", int64, inputs.mask, start=1)
    past = apply("Sub", "past", int64, total, apply("Shape", "new", int64, inputs.tokens, start=1))
    narrow = apply("Cast", "total_int32", int32, total, to=int32.value)
    last = apply("Sub", "last", int32, narrow, add_constant(first, "one_int32", np.ones(1, np.int32)))
    batch = apply("Shape", "batch", int64, inputs.mask, end=1)
    return _Lengths(
        apply("Expand", "lasts", int32, last, batch), apply("Squeeze", "scalar", int32, narrow), past
    )


def _fuse(cached: _Cached, lengths: _Lengths, factors: dict[ir.Value, ir.Value]) -> None:
    block, anchor = cached.block, cached.block.result
    query, scale = without_scale(merge_heads(anchor, block.query))
    appended = [merge_heads(anchor, operand(concat, 1)) for concat in cached.updates]
    pasts = [operand(concat) for concat in cached.updates]
    heads = (dims_of(operand(cached.updates[0], 1)) or [])[1]
    assert isinstance(heads, int)
    node = ir.node(
        OPERATOR,
        [query, *appended, *pasts, lengths.last_positions, lengths.total, None, None, None, cached.mask],
        {"num_heads": block.heads, "kv_num_heads": heads, "scale": block.scale * scale},
        domain=DOMAIN,
        num_outputs=3,
        metadata_props=dict(anchor.metadata_props),
    )
    anchor.prepend(node)
    for concat, present in zip(cached.updates, node.outputs[1:], strict=True):
        old = concat.outputs[0]
        present.name, present.type, present.shape = old.name, old.type, old.shape
        bypass(concat, present)
    result = node.outputs[0]
    if cached.zeroing and (kept := cached.kept):
        assert query.shape is not None
        result.name, result.type = f"{anchor.outputs[0].name}{LAYOUT_MARK}merged", query.type
        result.shape, block = query.shape.copy(), replace(block, result=cached.zeroing)
        if kept not in factors:
            name = f"{kept.name}{LAYOUT_MARK}merged"
            factors[kept] = insert_before(anchor, "Squeeze", [kept, add_ints(anchor, 1)], name)
        result = insert_before(cached.zeroing, "Mul", [result, factors[kept]], "")
    replace_result(block, query, result)


def _read_past_length_from_mask(inputs: DecoderInputs, length: ir.Value) -> None:
    """A shared buffer is as long as its capacity, whatever it holds."""
    for past in inputs.pasts:
        for node in past.consumers():
            if list(_axes_read(node)) == [_LENGTH_AXIS]:
                length.shape = node.outputs[0].shape
                bypass(node, length)
