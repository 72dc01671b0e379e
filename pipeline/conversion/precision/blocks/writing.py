"""Writing rounded weights into a graph, each behind a DequantizeLinear."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, add_ints, insert_before, take_over
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.passes.cleanup import raise_opset
from pipeline.conversion.graph.passes.framework import tidy
from pipeline.conversion.graph.queries import constant, is_float, name_of
from pipeline.conversion.precision.blocks.rounding import BLOCK, Rounded
from pipeline.conversion.precision.blocks.scheme import WeightScheme
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.quantize.tables import lookups_of

FLOAT = ir.DataType.FLOAT
_BLOCKS_OPSET = 21
_SCALES_AT = {"DequantizeLinear": 1, "MatMulNBits": 2, "GatherBlockQuantized": 2}


def write_weights(model: ir.Model, scheme: WeightScheme, folder: Path, int8_in_blocks: bool) -> None:
    fresh, layers = FreshNames(model), {layer.name: layer for layer in find_layers(model.graph)}
    for matrix in scheme.matrices:
        readers = [layers[name] for name in matrix.layers]
        name, is_table = matrix.table or name_of(readers[0].weight), matrix.table is not None
        is_blocked = matrix.bits == 4 or int8_in_blocks
        stored = _Stored(model.graph, fresh, name, matrix.read(folder), is_table, is_blocked)
        for lookup in lookups_of(model.graph.initializers[name]) if is_table else ():
            stored.look_up(lookup)
        for layer in readers:
            stored.multiply(layer)
    tidy(model)
    if int8_in_blocks or any(matrix.bits == 4 for matrix in scheme.matrices):
        raise_opset(model, _BLOCKS_OPSET)


class _Stored:
    """One matrix's constants. A table's are [row, column], and any other's [input, output]."""

    def __init__(
        self,
        graph: ir.Graph,
        fresh: FreshNames,
        name: str,
        rounded: Rounded,
        is_table: bool,
        is_blocked: bool,
    ) -> None:
        self._fresh, self._name, self._is_table = fresh, name, is_table
        steps, scales = rounded.steps, rounded.scales
        self._width = len(steps)
        self._padding = -len(steps) % BLOCK if is_blocked else 0  # TensorRT takes only whole blocks
        steps = np.pad(steps, [(0, self._padding), (0, 0)]) if self._padding else steps
        if is_blocked:
            is_doubled = rounded.bits == 8 and not len(steps) % (2 * BLOCK)  # which a CPU multiplies faster
            size = 2 * BLOCK if is_doubled else BLOCK
            scales = np.broadcast_to(scales, (len(steps) // size, steps.shape[1]))
            self._attributes = {"axis": int(is_table), "block_size": size}
        else:
            scales, self._attributes = scales[0], {"axis": int(not is_table)}
        parts = {"quantized": steps.astype(ml_dtypes.int4) if rounded.bits == 4 else steps, "scale": scales}
        if not is_blocked:
            parts["zero_point"] = np.zeros(scales.shape, np.int8)
        self._inputs = [
            add_constant(graph, fresh(f"{name}/{part}"), np.ascontiguousarray(each.T if is_table else each))
            for part, each in parts.items()
        ]

    def look_up(self, lookup: ir.Node) -> None:
        lookup.replace_input_with(0, self._dequantized(lookup))
        if self._padding:
            rows = lookup.outputs[0]
            bounds = [add_ints(lookup, number) for number in (0, self._width, -1)]
            kept = insert_before(lookup, "Slice", [rows, *bounds], self._fresh.like(rows, "Slice"))
            kept.shape, rows.shape = rows.shape, None
            take_over(kept, rows, self._fresh.like(rows, "padded"))

    def multiply(self, layer: Layer) -> None:
        node, weights = layer.node, self._dequantized(layer.node)
        if self._is_table:
            shape = list(weights.shape or ())
            weights = insert_before(node, "Transpose", [weights], self._fresh(f"{self._name}.T"), perm=(1, 0))
            weights.shape = ir.Shape(shape[::-1])
        node.replace_input_with(1, weights)
        node.attributes.pop("transB", None)
        if self._padding:
            inputs = [layer.input, add_ints(node, 0, self._padding), None, add_ints(node, layer.channel_axis)]
            node.replace_input_with(
                0, insert_before(node, "Pad", inputs, self._fresh.like(layer.input, "Pad"))
            )

    def _dequantized(self, reader: ir.Node) -> ir.Value:
        """Each reader has its own, which a runtime can then fuse with it."""
        name = self._fresh(f"{self._name}/dequantized")
        return insert_before(reader, "DequantizeLinear", self._inputs, name, FLOAT, **self._attributes)


def store_scales_in_fp16(model: ir.Model) -> int:
    """Those of blocks are a fifth of the file in fp32. A runtime widens them again as it loads the graph."""
    fresh, count = FreshNames(model), 0
    for node in list(model.graph):
        if node.op_type not in _SCALES_AT or not node.attributes.get_int("block_size", 0):
            continue
        scales = node.inputs[_SCALES_AT[node.op_type]]
        if scales is None or not is_float(scales) or (array := constant(scales)) is None:
            continue
        with np.errstate(over="ignore"):
            halves = array.astype(np.float16)
        if np.array_equal(halves, array):
            stored = add_constant(node, fresh(f"{scales.name}/f16"), halves)
            wide = insert_before(node, "Cast", [stored], fresh(f"{scales.name}/f32"), FLOAT, to=FLOAT.value)
            scales.replace_all_uses_with(wide)
            count += 1
    model.graph.sort()
    return count
