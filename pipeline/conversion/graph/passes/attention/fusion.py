"""Replacing attention blocks by ONNX Runtime's MultiHeadAttention."""

import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.edit import add_ints, bypass, insert_before
from pipeline.conversion.graph.names import LAYOUT_MARK
from pipeline.conversion.graph.passes.attention.masks import Biases, is_causal
from pipeline.conversion.graph.passes.attention.matching import Block, find_blocks, without_scale
from pipeline.conversion.graph.queries import is_op, only_consumer, operand, permutation, producer

DOMAIN, OPERATOR = "com.microsoft", "MultiHeadAttention"

SWAP_HEADS_AND_LENGTH = (0, 2, 1, 3)


def fuse_attention(model: ir.Model) -> int:
    biases, count = Biases(), 0
    for block in find_blocks(model):
        _fuse(block, biases)
        count += 1
    if count:
        model.opset_imports.setdefault(DOMAIN, 1)
        model.graph.sort()
    return count


def _fuse(block: Block, biases: Biases) -> None:
    anchor, rank = block.result, len(block.query.shape or ())
    key = transposed(anchor, block.transposed_key, (*range(rank - 2), rank - 1, rank - 2))
    value, causal = block.value, is_causal(block)
    query, scale = without_scale(merge_heads(anchor, block.query))
    caches = _cache_updates(block, key)
    if caches:
        key, value = (operand(concat, 1) for concat in caches)
    # Keys and values of one width may stay split into heads, which saves two copies.
    if caches or _unsplit(key) or _unsplit(value) or _width(value) != _width(block.query):
        key, value = merge_heads(anchor, key), merge_heads(anchor, value)
    pasts = [operand(concat, 0) for concat in caches]
    keys = [(key, len(key.shape or ()) - 2), *((past, 2) for past in pasts[:1])]
    bias = biases.of(block, query, keys) if block.masking and not causal else None

    attributes = {"num_heads": block.heads, "scale": block.scale * scale, "unidirectional": int(causal)}
    inputs = [query, key, value, None, None, bias, *pasts]
    node = ir.node(OPERATOR, inputs, attributes, domain=DOMAIN, num_outputs=1 + len(caches))
    node.metadata_props.update(anchor.metadata_props)
    anchor.prepend(node)
    for concat, present in zip(caches, node.outputs[1:], strict=True):
        old = concat.outputs[0]
        present.name, present.type, present.shape = old.name, old.type, old.shape
        bypass(concat, present)
    replace_result(block, query, node.outputs[0])


def replace_result(block: Block, query: ir.Value, merged: ir.Value) -> None:
    anchor, width = block.result, _width(block.value)
    assert query.shape is not None
    merged.name, merged.type = f"{anchor.outputs[0].name}{LAYOUT_MARK}merged", query.type
    merged.shape = ir.Shape([*query.shape[:2], block.heads * width])
    if len(block.query.shape or ()) == 3:
        bypass(anchor, merged)
        return
    split = insert_before(
        anchor, "Reshape", [merged, add_ints(anchor, 0, 0, block.heads, width)], merged.name
    )
    split.shape = ir.Shape([*query.shape[:2], block.heads, width])
    # The model nearly always goes straight on to merge the heads again.
    last = anchor
    while (reader := only_consumer(last.outputs[0])) and _keeps_shape(reader):
        last = reader
    if reader and is_op(reader, "Transpose") and reader.attributes.get_ints("perm") == SWAP_HEADS_AND_LENGTH:
        reshape = only_consumer(reader.outputs[0])
        if reshape and is_op(reshape, "Reshape") and dims_of(reshape.outputs[0]) == dims_of(merged):
            bypass(reshape, merged)
        else:
            bypass(reader, split)
    else:
        bypass(anchor, transposed(anchor, split, SWAP_HEADS_AND_LENGTH))


def _keeps_shape(node: ir.Node) -> bool:
    dims = dims_of(node.outputs[0])
    return is_op(node, "Reshape") and dims is not None and dims == dims_of(operand(node))


def _cache_updates(block: Block, key: ir.Value) -> list[ir.Node]:
    """The nodes that append the new keys and values to the past ones, if the operator can do that instead."""
    concats = [producer(tensor, "Concat") for tensor in (key, block.value)]
    found = [
        node
        for node in concats
        if node
        and node.graph is block.result.graph
        and node.attributes.get_int("axis") in (2, -2)
        and [len(part.shape or ()) for part in node.inputs if part] == [4, 4]
    ]
    # The operator takes past values only if they are as wide as the keys.
    if len(set(found)) < 2 or _width(block.value) != _width(block.query):
        return []
    new_lengths = {(dims_of(operand(node, 1)) or [])[2] for node in found}
    masks = [value for node, at in block.masking for i, value in enumerate(node.inputs) if value and i != at]
    # A mask that is sized after the joined keys would have to come both before and after the operator.
    return found if len(new_lengths) == 1 and not _depends_on([block.query, *masks], set(found)) else []


def _depends_on(values: list[ir.Value], nodes: set[ir.Node]) -> bool:
    waiting, seen = [node for value in values if (node := value.producer())], set()
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += node.predecessors()
    return bool(seen & nodes)


def merge_heads(anchor: ir.Node, value: ir.Value) -> ir.Value:
    """[batch, heads, length, width] as [batch, length, heads * width]."""
    if merged := _unsplit(value):
        return merged
    assert value.shape is not None
    batch, heads, length, width = value.shape
    assert isinstance(heads, int) and isinstance(width, int)
    by_position = transposed(anchor, value, SWAP_HEADS_AND_LENGTH)
    shape = add_ints(anchor, 0, 0, heads * width)
    merged = insert_before(anchor, "Reshape", [by_position, shape], f"{value.name}{LAYOUT_MARK}merged")
    merged.shape = ir.Shape([batch, length, heads * width])
    return merged


def _unsplit(value: ir.Value) -> ir.Value | None:
    """The tensor that the model split into these heads, if it did no more than that."""
    dims = dims_of(value) or []
    if len(dims) == 3:
        return value
    source, order = permutation(value)
    reshape = producer(source, "Reshape")
    if not reshape or order != SWAP_HEADS_AND_LENGTH:
        return None
    batch, heads, length, width = dims
    whole = dims_of(operand(reshape)) or []
    if len(whole) != 3 or not isinstance(heads, int) or not isinstance(width, int):
        return None
    # The number of values is the same, so one of the leading sizes settles the other.
    is_split = whole[2] == heads * width and (whole[0] == batch or whole[1] == length)
    return operand(reshape) if is_split else None


def transposed(anchor: ir.Node, value: ir.Value, order: tuple[int, ...]) -> ir.Value:
    """With at most one Transpose, counting those that lead to `value`."""
    assert value.shape is not None
    shape = ir.Shape([value.shape[axis] for axis in order])
    source, before = permutation(value)
    order = tuple(before[axis] for axis in order)
    if order == tuple(range(len(order))):
        source.shape = source.shape or shape
        return source
    result = insert_before(anchor, "Transpose", [source], f"{source.name}{LAYOUT_MARK}transposed", perm=order)
    result.shape = shape
    return result


def _width(value: ir.Value) -> int:
    width = (dims_of(value) or [])[-1]
    assert isinstance(width, int)
    return width
