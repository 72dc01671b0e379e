"""From the cleaned float graph to the graph that a backend takes, and an account of each layer."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from pipeline.convert.engine.onnxruntime.cpu_form import CpuWriter
from pipeline.convert.engine.tensorrt.lint import lint
from pipeline.convert.graph.edit import name_of
from pipeline.convert.graph.names import original_name
from pipeline.convert.graph.passes.specialize import after_precision, before_precision
from pipeline.convert.precision.calibrate.statistics import Ranges
from pipeline.convert.precision.layers import Layer, find_layers
from pipeline.convert.precision.narrow.narrowing import Narrowed, narrow
from pipeline.convert.precision.quantize.placement import is_kept_float, share, work
from pipeline.convert.precision.quantize.qdq import QdqWriter
from pipeline.convert.precision.quantize.scheme import Scheme
from pipeline.convert.precision.quantize.streams import fold_smoothing
from pipeline.core.variants import QUANTIZED_PRECISIONS, Dialect, Precision

NARROW_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_TYPE_NAMES = {
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
    ir.DataType.FLOAT8E4M3FN: "fp8",
    ir.DataType.UINT8: "int8",
}


@dataclass(frozen=True)
class Form:
    """What is left wider than the precision and its scheme ask."""

    extra_rounding: bool = True  # see `CpuWriter`
    floats: frozenset[str] = frozenset()  # layers of the scheme that stay in float after all
    wide: frozenset[str] = frozenset()  # the first outputs of nodes that stay in fp32
    narrows: bool = True  # false keeps every node in fp32


AS_ASKED = Form()


def lower_model(
    model: ir.Model,
    dialect: Dialect,
    precision: Precision,
    ranges: Ranges,
    scheme: Scheme | None = None,
    keep_float: Collection[str] = (),
    skip_passes: Collection[str] = (),
    form: Form = AS_ASKED,
) -> dict[str, Any]:
    """Rewrite in place. With no scheme, a graph keeps the Q/DQ that it has, if any."""
    peaks = {layer.name: ranges.peak(original_name(layer.input)) for layer in find_layers(model.graph)}
    unmatched = [glob for glob in keep_float if not any(is_kept_float(node, [glob]) for node in model.graph)]
    warnings = [f"keep_float: {glob} matches no module. The paths are in layers.arrow." for glob in unmatched]
    if scheme:
        for name in sorted(form.floats):
            del scheme.layers[name]
            scheme.reasons[name] = f"in {precision}, as this backend runs it, it adds too much error"
        fold_smoothing(model, scheme, ranges)
    passes = before_precision(model, dialect, precision, skip_passes)
    layers = find_layers(model.graph)
    rounds_extra = False
    if scheme and dialect == "onnxruntime":
        writer = CpuWriter(model, scheme, ranges, form.extra_rounding)
        writer.write()
        rounds_extra = writer.rounds_extra
    elif scheme:
        QdqWriter(model, scheme).write()
    narrowed = Narrowed({}, [])
    if form.narrows and (narrow_type := _narrow_type(model, dialect, precision, scheme)):
        wide = form.wide | _transposed_inputs(layers) if dialect == "onnxruntime" else form.wide
        reason = f"in {_TYPE_NAMES[narrow_type]} it adds too much error"
        narrowed = narrow(model, narrow_type, ranges, keep_float, dict.fromkeys(wide, reason))
    reasons = narrowed.reasons
    if precision in QUANTIZED_PRECISIONS:
        reasons = scheme.reasons if scheme else {layer.name: "it is float in the source" for layer in layers}
    rows = [_row(layer, peaks.get(layer.name), reasons, scheme) for layer in layers]
    quantized_share: float | None = share((layer for layer in layers if layer.quantized_type), layers, ranges)
    if quantized_share and (inner := len(find_layers(model.graph.all_nodes())) - len(layers)):
        quantized_share = None
        warnings.append(
            f"The quantized share is not known: an If or a Loop holds {inner} of the layers, "
            "whose work cannot be counted and which convert-fleet does not quantize."
        )
    is_counted = precision in NARROW_TYPES and work(layers, ranges)
    narrow_layers = (layer for layer in layers if layer.name not in reasons)
    narrow_share = share(narrow_layers, layers, ranges) if is_counted else None
    passes = {**passes, **after_precision(model, dialect, precision, skip_passes)}
    findings = lint(model) if dialect == "tensorrt" else []
    return {
        "quantized_share": quantized_share,
        "narrow_share": narrow_share,
        "passes": passes,
        "layers": rows,
        "lint": findings,
        "warnings": warnings,
        "rounds_extra": rounds_extra,
        "narrowed": narrowed.parts,
    }


def _transposed_inputs(layers: Collection[Layer]) -> set[str]:
    """ONNX Runtime crashes on loading an fp16 Transpose before a MatMul, as after a batch-first LSTM."""
    producers = (layer.input.producer() for layer in layers if layer.op == "MatMul")
    return {name_of(node.outputs[0]) for node in producers if node and node.op_type == "Transpose"}


def _narrow_type(
    model: ir.Model, dialect: Dialect, precision: Precision, scheme: Scheme | None
) -> ir.DataType | None:
    """A graph that came quantized stays in fp32, which holds its trained scales exactly."""
    if scheme and dialect == "tensorrt":
        return ir.DataType.FLOAT16 if model.opset_imports[""] >= 19 else None  # Q/DQ takes fp16 from there on
    return NARROW_TYPES.get(precision)


def _row(layer: Layer, peak: float | None, reasons: dict[str, str], scheme: Scheme | None) -> dict[str, Any]:
    dtype = layer.quantized_type or layer.weight.dtype or ir.DataType.FLOAT
    return {
        "layer": layer.path,
        "op": layer.op,
        "dtype": _TYPE_NAMES.get(dtype, dtype.name.lower()),
        "range": peak,
        "error": scheme.errors.get(layer.name) if scheme else None,
        "reason": None if layer.quantized_type else reasons.get(layer.name),
    }
