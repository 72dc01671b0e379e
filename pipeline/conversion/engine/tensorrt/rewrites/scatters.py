"""Scatters that add up, or otherwise combine, what lands on one index.

TensorRT-RTX only overwrites. A product with a one-hot matrix would take memory for rows times updates, and
spread one NaN to every row. So the updates are sorted by index, and each run of equal indices is combined.
"""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.formulas import Formula, write_out
from pipeline.conversion.graph.queries import operand, producer

_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_INT = ir.DataType.INT64


def sort_scatters(model: ir.Model) -> int:
    return write_out(model, _scatter, "ScatterElements")


def _scatter(op: Formula, node: ir.Node) -> ir.Value | None:
    data, indices, updates = (operand(node, index) for index in range(3))
    combine = _COMBINE.get(node.attributes.get_string("reduction", "none"))
    if combine is None or not data.shape or data.dtype is None:
        return None
    rank, dtype = len(data.shape), data.dtype
    axis = node.attributes.get_int("axis", 0) % rank
    if dtype == ir.DataType.BOOL:
        combine, dtype = "Max" if combine in ("Add", "Max") else "Min", ir.DataType.INT32
    elif dtype.is_floating_point():
        dtype = ir.DataType.FLOAT
    by_rows = axis == 0 and _moves_whole_rows(data, indices)
    size, indices = op.size(data, axis), op.cast(indices, _INT)
    indices = op.Where(op.Less(indices, 0), op.Add(indices, size), indices)
    if by_rows:
        keys = op.Gather(op.Flatten(indices, axis=1), 0, axis=1)
    else:
        keys = op.Reshape(_flat_positions(op, data, indices, axis, rank), [-1])
    table, rows = (op.Flatten(op.cast(each, dtype), axis=1 if by_rows else rank) for each in (data, updates))
    result = _combine_rows(op, table, keys, rows, combine, dtype)
    return op.cast(op.Reshape(result, op.Shape(data), allowzero=1), data.dtype)


def _moves_whole_rows(data: ir.Value, indices: ir.Value) -> bool:
    """Then one index for each row is sorted, and not one for each value."""
    expand = producer(indices, "Expand")
    column, spread, whole = expand and dims_of(operand(expand)), dims_of(indices), dims_of(data)
    if not (column and spread and whole) or len(column) != len(whole):
        return False
    return all(size == 1 for size in column[1:]) and spread[1:] == whole[1:]


def _flat_positions(op: Formula, data: ir.Value, indices: ir.Value, axis: int, rank: int) -> ir.Value:
    def along(each: int) -> ir.Value:
        if each == axis:
            return indices
        places = op.Range(0, op.size(indices, each), 1)
        return op.Reshape(places, [-1 if other == each else 1 for other in range(rank)])

    position = along(0)
    for each in range(1, rank):
        position = op.Add(op.Mul(position, op.size(data, each)), along(each))
    return position


def _combine_rows(
    op: Formula, table: ir.Value, keys: ir.Value, rows: ir.Value, combine: str, dtype: ir.DataType
) -> ir.Value:
    # One more update, for a row past the end, so that no tensor in a loop is empty.
    spare = op.size(table, 0)
    keys, rows = op.Concat(keys, op.shape(spare), axis=0), op.Pad(rows, [0, 0, 1, 0])
    count = op.size(keys, 0)
    places = op.Range(0, count, 1)

    def by_one_bit(op: Formula, keys: ir.Value, order: ir.Value, power: ir.Value) -> list[ir.Value]:
        """A step of a radix sort, since TopK sorts no more than 3,840 values."""
        bit = op.Mod(op.Div(keys, power), 2)
        ones = op.CumSum(bit, 0)
        behind = op.Sub(op.Add(count, ones), op.Add(op.ReduceSum(bit), 1))
        to = op.Where(op.Equal(bit, 1), behind, op.Sub(places, ones))
        return [
            op.ScatterElements(keys, to, keys),
            op.ScatterElements(order, to, order),
            op.Add(power, power),
        ]

    keys, order, _ = op.repeat(_bits(op, spare), by_one_bit, (keys, _INT, 1), (places, _INT, 1), (1, _INT, 0))

    def with_earlier(op: Formula, rows: ir.Value, keys: ir.Value, reach: ir.Value) -> list[ir.Value]:
        """Each step doubles how much of its run a row holds, until the last row holds it all."""
        earlier = op.Max(op.Sub(places, reach), 0)
        joins = op.And(op.GreaterOrEqual(places, reach), op.Equal(op.Gather(keys, earlier), keys))
        joined = getattr(op, combine)(op.Gather(rows, earlier), rows)
        return [op.Where(op.Unsqueeze(joins, [1]), joined, rows), op.Identity(keys), op.Add(reach, reach)]

    # The keys go round with the rows, since the builder fails on a loop that reads another loop's result.
    state = (op.Gather(rows, order), dtype, 2), (keys, _INT, 1), (1, _INT, 0)
    rows = op.repeat(_bits(op, count), with_earlier, *state)[0]
    following = op.Gather(keys, op.Min(op.Add(places, 1), op.Sub(count, 1)))
    ends = op.Where(op.Equal(keys, following), spare, keys)
    last = op.ScatterElements(op.Expand(-1, op.shape(op.Add(spare, 1))), ends, places)
    last = op.Slice(last, [0], [-1], [0])
    combined = getattr(op, combine)(table, op.Gather(rows, op.Max(last, 0)))
    return op.Where(op.Unsqueeze(op.Less(last, 0), [1]), table, combined)


def _bits(op: Formula, number: ir.Value) -> ir.Value:
    return op.ReduceSum(op.cast(op.LessOrEqual(2 ** np.arange(31), number), _INT), keepdims=0)
