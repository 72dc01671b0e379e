"""From a float graph and its statistics to a scheme, and the account of it."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.conversion.graph.queries import name_of
from pipeline.conversion.precision.calibrate.statistics import Statistics
from pipeline.conversion.precision.layers import Layer, find_layers
from pipeline.conversion.precision.lowered import Chosen
from pipeline.conversion.precision.quantize.formats import NumberFormat
from pipeline.conversion.precision.quantize.placement import reasons_to_stay_float, share, work
from pipeline.conversion.precision.quantize.quantizer import Quantizer, Style
from pipeline.conversion.precision.quantize.scheme import Scheme
from pipeline.conversion.precision.quantize.tables import find_tables
from pipeline.conversion.precision.search.goal import Deviation, Goal
from pipeline.conversion.precision.search.rehearsal import Rehearsal
from pipeline.conversion.precision.search.search import Search
from pipeline.conversion.precision.search.simulation import Simulator
from pipeline.conversion.precision.search.trials import Trials
from pipeline.core.precisions import Kernels


@dataclass(frozen=True)
class SchemeOptions:
    format: NumberFormat
    kernels: Kernels
    method: str
    percentile: float
    keep_float: Collection[str]
    goal: Goal | None  # with none, nothing is tried out: the method's scales are taken as they are


def choose_scheme(
    model: ir.Model, statistics: Statistics, rehearsal: Rehearsal, options: SchemeOptions, threads: int = 1
) -> tuple[Scheme, Chosen]:
    ranges, goal, name = statistics.ranges, options.goal, options.format.name
    every_layer = find_layers(model.graph)
    reasons = reasons_to_stay_float(every_layer, ranges, options.keep_float, options.kernels)
    placed = [layer for layer in every_layer if layer.name not in reasons]
    layers = [layer for layer in placed if layer.op != "LSTM"]
    scheme = Scheme(
        options.format,
        reasons=reasons,
        recurrent=[layer.name for layer in placed if layer not in layers],
        tables=[name_of(table) for table in find_tables(model.graph, options.keep_float)],
    )
    if not layers:
        return scheme, Chosen(rejection=scheme.rejection)

    quantizer = Quantizer(layers, statistics, options.format, options.percentile, options.kernels)
    simulator = Simulator(model, layers, options.format, threads)
    floats: set[Layer] = set()
    if goal is None:
        style = Style(options.method)
        choice = {layer: quantizer.quantize(layer, style) for layer in layers}
    else:
        search = Search(
            layers, quantizer, Trials(simulator, rehearsal, goal), options.method, rehearsal.few(ranges)
        )
        outcome = search.recover()
        if outcome and goal.tolerance.search:
            costs = {layer: work([layer], ranges) for layer in layers}
            floats = search.fall_back(outcome, costs, goal.tolerance.min_quantized_share)
        style, choice = search.style, search.choice

    errors = simulator.own_errors(choice, rehearsal.inputs[0].arrays)
    scheme.errors = {layer.name: float(f"{error:.4g}") for layer, error in errors.items()}
    scheme.layers = {layer.name: numbers for layer, numbers in choice.items() if layer not in floats}
    rejection = None
    if goal and outcome and floats:
        total = sum(search.sensitivities.values()) or 1
        blame = {layer: search.sensitivities[layer] / total for layer in layers if layer in floats}
        is_for_the_score = outcome.room < outcome.margin and not outcome.missed()
        why = "quality.max_drop is at risk" if is_for_the_score else "the tolerance is missed"
        for layer, part in blame.items():
            scheme.reasons[layer.name] = f"in {name} it causes {part:.1%} of the error, and {why}"
        kept = 1 - share(floats, placed, ranges)
        if not kept or kept < goal.tolerance.min_quantized_share - 1e-9:
            rejection = _rejection(name, kept, goal, outcome, blame)
    return scheme, Chosen(str(style), rejection)


def _rejection(name: str, kept: float, goal: Goal, outcome: Deviation, blame: dict[Layer, float]) -> str:
    worst = sorted(blame, key=lambda layer: -blame[layer])[:3]
    missed = outcome.missed() or ["the tolerance is met with too little to spare"]
    return (
        f"The tolerance holds with only {kept:.0%} of the work in {name}, and min_quantized_share is "
        f"{goal.tolerance.min_quantized_share:g}. Fully quantized, on the calibration data, {missed[0]}. "
        f"Most of the error comes from {', '.join(f'{layer.path} ({blame[layer]:.0%})' for layer in worst)}. "
        "Give more calibration data, allow more error or a smaller share, or use fp16."
    )
