"""From a prepared model to its graph in one precision."""

from dataclasses import replace

from pipeline.convert.context import Prepared, Steps
from pipeline.convert.precision.calibrate.steps import calibrate, has_calibration_data
from pipeline.convert.precision.lower_stage import Lower
from pipeline.convert.precision.search.quantize_stage import Quantize
from pipeline.convert.precision.search.rehearse_stage import Audition, Rehearse
from pipeline.convert.validate.check_stage import Evidence
from pipeline.convert.validate.diagnose_stage import Diagnose
from pipeline.core.errors import ModelError
from pipeline.core.variants import QUANTIZED_PRECISIONS, Dialect, Precision
from pipeline.store.artifact import Artifact, Result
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
    if precision != "fp32":
        _require_telling_samples(model, prepared.samples, precision)
    info: dict = {"calibration_samples": 0}
    ranges = scheme = audition = None
    if precision != "fp32":
        statistics = await calibrate(steps, model, graph, prepared.signature, prepared.samples)
        ranges = statistics.artifact.subfolder("ranges")
        if has_data and not is_quantized:
            info["calibration_samples"] = statistics.info.get("samples", 0)
        if needs_scheme or (model.tolerance[precision].search and not is_quantized):
            audition = await _audition(steps, model, prepared, ranges, precision)
    if needs_scheme and audition:
        options = model.calibration
        quantize = Quantize(
            graph,
            statistics.artifact,
            audition,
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
    if audition and audition.tolerance and "rejection" not in info:
        stage = replace(stage, audition=audition)
    lowered = await steps.run(stage, precision=precision, part=dialect)
    info |= lowered.info
    share = info.get("quantized_share" if needs_scheme else "narrow_share")
    if (
        "rejection" not in info
        and share is not None
        and share < model.tolerance[precision].min_quantized_share
    ):
        # The limit binds only the search, and little of a model may be able to take the precision at all.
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
        _remedy(model, prepared, precision),
        model.skip_passes,
    )
    return (await steps.run(stage, precision=precision, part=dialect)).info.get("diagnosis", "")


def _remedy(model: Model, prepared: Prepared, precision: Precision) -> str:
    """The data is only to blame where the same graph was tried on other data, and passed."""
    if precision == "fp32" or prepared.exported.info.get("quantized"):
        return "Try another backend, or allow more error."
    if not model.tolerance[precision].search:
        return "List such layers in keep_float, or take `search: false` out of the tolerance."
    if not has_calibration_data(model, prepared.samples):
        return "List such layers in keep_float, or use a wider precision."
    return (
        "The same graph passed on the calibration data. "
        "Give more of that, and more like the validation data, or list such layers in keep_float."
    )


def _require_telling_samples(model: Model, samples: Result, precision: Precision) -> None:
    """What a narrow type loses depends on the inputs' values, and shows in how the outputs vary with them."""
    if names := samples.info.get("undescribed_inputs"):
        raise ModelError(
            f"{precision} cannot be proved on made-up inputs: {model.name} has no data, "
            f"and nothing says what values {', '.join(names)} takes",
            "Give real samples under data:, or each input a `range: [lowest, highest]`.",
        )
    if samples.info.get("validation_samples") == 1:
        raise ModelError(
            f"{precision} cannot be proved on the one validation sample that {model.name} has",
            "Give more data: it takes two samples to see whether the outputs still follow the inputs.",
        )


async def _audition(
    steps: Steps, model: Model, prepared: Prepared, ranges: Artifact, precision: Precision
) -> Audition:
    has_data = has_calibration_data(model, prepared.samples)
    folders = ("calibration", "calibration-shapes") if has_data else ("validation", "shapes")
    samples, corners = map(prepared.samples.artifact.subfolder, folders)
    stage = Rehearse(prepared.rewritten.artifact, prepared.signature, ranges, samples, corners)
    tolerance = model.tolerance[precision]
    if not tolerance.search and model.calibration.method != "auto":
        return Audition((await steps.run(replace(stage, corners=None), part="one batch")).artifact)
    rehearsal = (await steps.run(stage)).artifact
    metric = await steps.code(tolerance.metric.function, tolerance.metric.args) if tolerance.metric else None
    return Audition(rehearsal, tolerance, tuple(prepared.reference.info.get("logits", ())), metric)
