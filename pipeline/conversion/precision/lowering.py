"""From the cleaned float graph to the graph that a backend takes, and an account of each layer."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from pipeline.conversion.engine.dialect import Dialect, Extra
from pipeline.conversion.graph.names import layer_name, original_name
from pipeline.conversion.graph.queries import operand, producer
from pipeline.conversion.precision.blocks.scheme import WeightScheme
from pipeline.conversion.precision.blocks.writing import write_weights
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.lowered import LayerAccount, Lowered
from pipeline.conversion.precision.narrow.narrowing import Narrowed, narrow
from pipeline.conversion.precision.quantize.placement import is_kept_float, share, work
from pipeline.conversion.precision.quantize.scheme import Scheme
from pipeline.conversion.precision.quantize.streams import fold_smoothing
from pipeline.conversion.precision.quantize.tables import lookups_of, quantize_tables
from pipeline.core.precisions import PRECISIONS, precision_of
from pipeline.core.variants import Precision


@dataclass(frozen=True)
class Form:
    """What is left wider than the precision and its scheme ask."""

    without: frozenset[Extra] = frozenset()
    floats: frozenset[str] = frozenset()  # parts of the scheme that stay in float after all
    wide: frozenset[str] = frozenset()  # the first outputs of nodes that stay in fp32
    narrows: bool = True  # false keeps every node in fp32


AS_ASKED = Form()
_UNCOUNTED = (
    "The quantized share is not known: an If or a Loop holds {} of the layers, "
    "whose work cannot be counted and which convert-fleet does not quantize."
)


@dataclass(frozen=True)
class Written:
    """A graph in one form: its account, and what another form could leave wider."""

    lowered: Lowered
    extras: list[Extra]
    narrowed: Narrowed


def lower_model(
    model: ir.Model,
    dialect: Dialect,
    precision: Precision,
    ranges: Ranges,
    scheme: Scheme | None = None,
    keep_float: Collection[str] = (),
    skip_passes: Collection[str] = (),
    form: Form = AS_ASKED,
) -> Written:
    """Rewrite in place. With no scheme, a graph keeps the Q/DQ that it has, if any."""
    numerics = PRECISIONS[precision]
    peaks, warnings = _peaks(model, ranges), _unmatched(model, keep_float)
    tables = {
        name: lookups_of(model.graph.initializers[name])[0] for name in (scheme.tables if scheme else ())
    }
    if scheme:
        scheme.leave_in_float(form.floats, f"in {precision}, as this backend runs it, it adds too much error")
        fold_smoothing(model, scheme, ranges)
    passes = dialect.before_precision(model, precision, skip_passes)
    layers = find_layers(model.graph)
    ops = {layer: layer.op for layer in layers}  # before a backend has put its own in their place
    inner = len(find_layers(model.graph.all_nodes())) - len(layers)
    extras = []
    if scheme:
        quantize_tables(model, scheme)
        extras = dialect.write_scheme(model, scheme, ranges, form.without)

    # A graph that came quantized stays in fp32, which holds its trained scales exactly.
    dtype = dialect.type_beside_scheme(model) if scheme else None
    dtype = ir.DataType[numerics.weights] if numerics.is_narrow_float else dtype
    narrowed = _narrow(model, dtype, ranges, keep_float, form, dialect.wide_nodes(layers))

    reasons = narrowed.reasons
    if numerics.is_quantized:
        reasons = scheme.reasons if scheme else {layer.name: "it is float in the source" for layer in layers}
    accounts = [_table_account(name, lookup, reasons) for name, lookup in tables.items()]
    accounts += [_account(layer, ops[layer], peaks.get(layer.name), reasons, scheme) for layer in layers]
    quantized_share: float | None = share((layer for layer in layers if layer.quantized_type), layers, ranges)
    if scheme and not layers:
        quantized_share = None  # of a model that is all tables
    if quantized_share and inner:
        quantized_share = None
        warnings.append(_UNCOUNTED.format(inner))
    warnings += [extra.warning_without for extra in form.without if extra.warning_without]
    narrow_share = None
    if numerics.is_narrow_float and work(layers, ranges):
        narrow_share = share((layer for layer in layers if layer.name not in reasons), layers, ranges)
    passes |= dialect.after_precision(model, skip_passes)
    rejection = scheme.rejection if scheme else None  # its last table may have followed a layer into float
    lowered = Lowered(quantized_share, narrow_share, passes, accounts, warnings, rejection=rejection)
    return Written(lowered, extras, narrowed)


def lower_weights(
    model: ir.Model,
    dialect: Dialect,
    precision: Precision,
    ranges: Ranges,
    scheme_folder: Path,
    keep_float: Collection[str] = (),
    skip_passes: Collection[str] = (),
    form: Form = AS_ASKED,
) -> Written:
    """As `lower_model`, where only the weights are quantized."""
    scheme = WeightScheme.load(scheme_folder)
    peaks, warnings = _peaks(model, ranges), _unmatched(model, keep_float)
    initializers = model.graph.initializers
    names = [each.table for each in scheme.matrices if each.table]
    names += [name for name in scheme.reasons if name in initializers and name not in names]
    tables = {name: lookups[0] for name in names if (lookups := lookups_of(initializers[name]))}
    passes = dialect.before_precision(model, precision, skip_passes)
    write_weights(model, scheme, scheme_folder, dialect.int8_in_blocks)
    layers = find_layers(model.graph)
    dtype = dialect.type_beside_scheme(model)
    narrowed = _narrow(model, dtype, ranges, keep_float, form, dialect.wide_nodes(layers))

    accounts = [_table_account(name, lookup, scheme.reasons) for name, lookup in tables.items()]
    for layer in layers:
        facts = peaks.get(layer.name), scheme.errors.get(layer.name), scheme.reasons.get(layer.name)
        accounts.append(LayerAccount(layer.path, layer.op, _shown(layer.stored_type), *facts))
    asked = [layer for layer in layers if _shown(layer.stored_type) == precision]
    quantized_share = share(asked, layers, ranges) if layers else None
    if quantized_share and (inner := len(find_layers(model.graph.all_nodes())) - len(layers)):
        quantized_share = None
        warnings.append(_UNCOUNTED.format(inner))
    passes |= dialect.after_precision(model, skip_passes)
    return Written(Lowered(quantized_share, None, passes, accounts, warnings), [], narrowed)


def _peaks(model: ir.Model, ranges: Ranges) -> dict[str, float | None]:
    return {layer.name: ranges.peak(original_name(layer.input)) for layer in find_layers(model.graph)}


def _unmatched(model: ir.Model, keep_float: Collection[str]) -> list[str]:
    return [
        f"keep_float: {glob} matches no module. The run's layers.arrow lists the modules' paths."
        for glob in keep_float
        if not any(is_kept_float(node, [glob]) for node in model.graph)
    ]


def _narrow(
    model: ir.Model,
    dtype: ir.DataType | None,
    ranges: Ranges,
    keep_float: Collection[str],
    form: Form,
    wide_nodes: dict[str, str],
) -> Narrowed:
    if not dtype or not form.narrows:
        return Narrowed({}, [])
    too_coarse = dict.fromkeys(form.wide, f"in {precision_of(dtype.name)} it adds too much error")
    return narrow(model, dtype, ranges, keep_float, too_coarse | wide_nodes)


def _table_account(name: str, lookup: ir.Node, reasons: dict[str, str]) -> LayerAccount:
    table = operand(lookup)
    dtype = operand(node).dtype if (node := producer(table, "DequantizeLinear")) else table.dtype
    return LayerAccount(layer_name(lookup), lookup.op_type, _shown(dtype), None, None, reasons.get(name))


def _shown(dtype: ir.DataType | None) -> str:
    name = (dtype or ir.DataType.FLOAT).name
    return precision_of(name.replace("UINT", "INT")) or name.lower()


def _account(
    layer: Layer, op: str, peak: float | None, reasons: dict[str, str], scheme: Scheme | None
) -> LayerAccount:
    return LayerAccount(
        layer=layer.path,
        op=op,
        dtype=_shown(layer.quantized_type or layer.weight.dtype),
        range=peak,
        error=scheme.errors.get(layer.name) if scheme else None,
        reason=None if layer.quantized_type else reasons.get(layer.name),
    )
