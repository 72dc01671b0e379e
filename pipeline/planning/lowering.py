"""From a prepared model to its graph in one precision."""

from dataclasses import replace

from pipeline.errors import ModelError
from pipeline.planning.calibration import calibrate, has_calibration_data
from pipeline.planning.steps import Prepared, Steps
from pipeline.stages.check import Evidence
from pipeline.stages.diagnose import Diagnose
from pipeline.stages.lower import Lower
from pipeline.stages.quantize import Quantize, Rehearsal
from pipeline.store.artifact import Result
from pipeline.variants import QUANTIZED_PRECISIONS, Dialect, Precision
from pipeline.zoo.schema import Model, Target


async def lower(
    steps: Steps, model: Model, prepared: Prepared, dialect: Dialect, precision: Precision
) -> Result:
    """The graph, with `quantized_share`, `calibration_samples`, `passes`, `layers` and maybe `rejection`."""
    graph = prepared.rewritten.artifact
    is_quantized = prepared.exported.info.get("quantized", False)
    if is_quantized and precision != "int8":
        raise ModelError(
            f"{model.name} is already quantized, so it has no {precision} form",
            "Set precisions: [int8] for it.",
        )
    needs_scheme = precision in QUANTIZED_PRECISIONS and not is_quantized
    has_data = has_calibration_data(model, prepared.samples)
    if needs_scheme and not has_data and not prepared.exported.pending:
        raise ModelError(
            f"{precision} needs calibration data, and {model.name} has none",
            "Give real samples under data: {calibration: ...}: scales from random inputs would be wrong.",
        )
    info: dict = {"calibration_samples": 0}
    ranges = scheme = rehearsal = None
    if precision != "fp32":
        statistics = await calibrate(steps, model, graph, prepared.signature, prepared.samples)
        ranges = statistics.artifact.subfolder("ranges")
        if has_data and not is_quantized:
            info["calibration_samples"] = statistics.info.get("samples", 0)
    if needs_scheme:
        rehearsal, options = await _rehearsal(steps, model, prepared, precision), model.calibration
        quantize = Quantize(
            graph,
            statistics.artifact,
            rehearsal,
            precision,
            options.method,
            options.percentile,
            model.keep_float,
        )
        chosen = await steps.run(quantize, precision=precision)
        scheme = chosen.artifact
        info |= chosen.info
    keep_float = () if precision == "fp32" else model.keep_float
    stage = Lower(graph, dialect, precision, ranges, scheme, keep_float, model.skip_passes)
    if dialect == "onnxruntime" and rehearsal and rehearsal.tolerance:
        stage = replace(stage, rehearsal=rehearsal)
    lowered = await steps.run(stage, precision=precision, part=dialect)
    info |= lowered.info
    share = info.get("quantized_share", 1)
    if needs_scheme and "rejection" not in info and share < model.tolerance[precision].min_quantized_share:
        # The limit is on the work that could be quantized, which may be little of the model.
        warning = f"Only {share:.1%} of the work is in {precision}. layers.arrow says why."
        info["warnings"] = [*info["warnings"], warning]
    return Result(lowered.artifact, info)


def builder_refusal(lowered: Result, target: Target, compute_capability: int | None) -> str | None:
    """Why the target's builder would not take the graph, as far as the lint knows."""
    is_rtx = target.backend == "tensorrt-rtx"
    applies = {
        "all": True,
        "rtx": is_rtx,
        "rtx-sm75": is_rtx and compute_capability == 75,
        "no-plugins": not target.builder.plugins,
    }
    findings = [text for scope, text in lowered.info.get("lint", ()) if applies[scope]]
    if not findings:
        return None
    remedy = "Change the model, the precision or the target."
    return f"{target.backend} cannot build this graph: {'; '.join(findings)}. {remedy}"


async def diagnose(
    steps: Steps,
    model: Model,
    prepared: Prepared,
    lowered: Result,
    dialect: Dialect,
    precision: Precision,
    evidence: Evidence,
) -> str:
    """Where a graph that missed its tolerance on the CPU first diverges."""
    stage = Diagnose(
        prepared.exported.artifact,
        prepared.rewritten.artifact,
        lowered.artifact,
        replace(evidence, metric=None),
        dialect,
        precision,
        model.tolerance[precision].model_copy(update={"metric": None}),
        model.skip_passes,
    )
    return (await steps.run(stage, precision=precision, part=dialect)).info.get("diagnosis", "")


async def _rehearsal(steps: Steps, model: Model, prepared: Prepared, precision: Precision) -> Rehearsal:
    tolerance, samples = model.tolerance[precision], prepared.samples.artifact.subfolder("calibration")
    if not tolerance.search and model.calibration.method != "auto":
        return Rehearsal(prepared.signature, samples)
    metric = await steps.code(tolerance.metric.function, tolerance.metric.args) if tolerance.metric else None
    return Rehearsal(
        prepared.signature, samples, tolerance, tuple(prepared.reference.info.get("logits", ())), metric
    )
