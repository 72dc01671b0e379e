"""The weights that can be rounded by themselves, each with all that reads it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.queries import constant, name_of, same_values
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.quantize.placement import KEPT_BY_USER, is_kept_float, work
from pipeline.conversion.precision.quantize.tables import TIED_TO_FLOAT, find_tables, is_tied

_LEAST_INPUTS = 16  # fewer would be padded to over twice their number


@dataclass(eq=False)
class Matrix:
    weights: np.ndarray  # [input, output], which for a table is [column, row]
    layers: list[Layer] = field(default_factory=list)
    table: ir.Value | None = None

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers] + ([name_of(self.table)] if self.table else [])


def find_matrices(
    graph: ir.Graph, ranges: Ranges, keep_float: Collection[str]
) -> tuple[list[Matrix], dict[str, str]]:
    """Also why each other layer stays in float."""
    layers, reasons = find_layers(graph), {}
    shared: dict[tuple[ir.Value, int | None], Matrix] = {}
    for layer in layers:
        if reason := _reason_to_stay_float(layer, ranges, keep_float):
            reasons[layer.name] = reason
        else:
            weights = layer.read_weight().T if layer.weight_axis == 0 else layer.read_weight()
            shared.setdefault((layer.weight, layer.weight_axis), Matrix(weights)).layers.append(layer)
    matrices = list(shared.values())
    for table in find_tables(graph, keep_float):
        rows = np.asarray(constant(table))
        if tied := next((m for m in matrices if m.table is None and same_values(m.weights.T, rows)), None):
            tied.table = table
        elif any(is_tied(layer, rows) for layer in layers if layer.name in reasons):
            reasons[name_of(table)] = TIED_TO_FLOAT
        elif rows.shape[1] >= _LEAST_INPUTS:
            matrices.append(Matrix(rows.T, table=table))
    return matrices, reasons


def _reason_to_stay_float(layer: Layer, ranges: Ranges, keep_float: Collection[str]) -> str | None:
    if is_kept_float(layer.node, keep_float):
        return KEPT_BY_USER
    if layer.is_convolution:
        return "only matrix products and tables can have just their weights quantized"
    if obstacle := layer.obstacle():
        return obstacle
    if not work([layer], ranges):
        return "no calibration sample reached it"
    if layer.channels[0] < _LEAST_INPUTS:
        return f"with under {_LEAST_INPUTS} inputs it gains nothing from blocks"
    weights = layer.read_weight()
    return None if np.isfinite([weights.min(), weights.max()]).all() else "its weights are not all finite"
