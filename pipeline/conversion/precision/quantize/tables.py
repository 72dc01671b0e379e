"""Embedding tables in 8 bits, with a scale for each row."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_constant, insert_after, insert_before
from pipeline.conversion.graph.names import FreshNames
from pipeline.conversion.graph.queries import constant, is_float, is_lookup, is_op, name_of, same_values
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.quantize.formats import magnitude
from pipeline.conversion.precision.quantize.placement import is_kept_float
from pipeline.conversion.precision.quantize.scheme import Scheme

FLOAT = ir.DataType.FLOAT
TIED_TO_FLOAT = "it shares its weights with a layer that stays in float"
_LEAST_VALUES = 4096
_LEAST_WIDTH = 8  # a row's scale takes as much room as four of its values


def lookups_of(table: ir.Value) -> list[ir.Node]:
    return [node for node, index in table.uses() if index == 0 and is_lookup(node)]


def find_tables(graph: ir.Graph, keep_float: Collection[str]) -> list[ir.Value]:
    """Those that are worth it, and that nothing but a tied layer would still need in float."""
    tables = []
    is_all_tables = all(layer.obstacle() for layer in find_layers(graph))
    least_values = 0 if is_all_tables else _LEAST_VALUES
    for table in graph.initializers.values():
        lookups, array = lookups_of(table), constant(table)
        if not lookups or array is None or not is_float(table) or array.ndim != 2 or table.is_graph_output():
            continue
        others = (node for node in table.consumers() if node not in lookups)
        if (
            array.size >= least_values
            and array.shape[1] >= _LEAST_WIDTH
            and all(is_op(node, "Gemm", "MatMul") for node in others)
            and not any(node.graph is not graph or is_kept_float(node, keep_float) for node in lookups)
            and np.isfinite(magnitude(array, None)).all()
        ):
            tables.append(table)
    return tables


def quantize_tables(model: ir.Model, scheme: Scheme) -> None:
    """Call it before the layers are written: a table takes the numbers of a layer that it is tied to."""
    fresh, layers = FreshNames(model), find_layers(model.graph)
    for name in list(scheme.tables):
        table = model.graph.initializers[name]
        array, lookups = constant(table), lookups_of(table)
        assert array is not None
        tied = next((layer for layer in layers if is_tied(layer, array)), None)
        if tied and tied.name not in scheme.layers:
            scheme.leave_in_float([name], TIED_TO_FLOAT)
            continue
        if tied:
            numbers = scheme.layers[tied.name]
            steps, scale = tied.grouped(numbers.weight)[0, :, :, 0], numbers.weight_scale
        else:
            # Before Blackwell, TensorRT refuses a network that has both int8 and fp8.
            scale = scheme.format.scale_for(magnitude(array, (1,)).ravel())
            steps = scheme.format.snap(array / scale[:, None]).astype(scheme.format.dtype.numpy())
        parts = {"quantized": steps, "scale": scale, "zero_point": np.zeros(scale.shape, steps.dtype)}
        inputs = [add_constant(model.graph, fresh(f"{name}/{part}"), each) for part, each in parts.items()]
        rows = insert_before(lookups[0], "DequantizeLinear", inputs, fresh(f"{name}/rows"), FLOAT, axis=0)
        for lookup in lookups:
            lookup.replace_input_with(0, rows)
            if tied and numbers.multiplier is not None:  # the layer's weights were divided by it
                factors = add_constant(lookup, fresh(f"{name_of(lookup)}/unsmoothing"), numbers.multiplier)
                insert_after(lookup.outputs[0], "Mul", [factors], fresh, FLOAT)
    model.graph.sort()


def is_tied(layer: Layer, table: np.ndarray) -> bool:
    if layer.is_convolution or layer.obstacle():
        return False
    return same_values(layer.grouped(layer.read_weight())[0, :, :, 0], table)
