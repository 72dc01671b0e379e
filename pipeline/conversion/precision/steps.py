"""From a prepared model to its graph in one precision."""

from dataclasses import replace

from pipeline.conversion.attempt import Prepared
from pipeline.conversion.context import Steps
from pipeline.conversion.data.samples_stage import CALIBRATION_CALLS, Sampled
from pipeline.conversion.precision.blocks.round_stage import RoundWeights
from pipeline.conversion.precision.calibrate.steps import calibrate, has_calibration_data
from pipeline.conversion.precision.lower_stage import Lower
from pipeline.conversion.precision.lowered import Chosen, Lowered
from pipeline.conversion.precision.search.aim import Aim
from pipeline.conversion.precision.search.quantize_stage import Quantize
from pipeline.conversion.precision.search.rehearse_stage import Audition, Rehearse
from pipeline.core.backends import TRAITS
from pipeline.core.errors import ModelError
from pipeline.core.precisions import PRECISIONS, PREQUANTIZED
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.core.variants import BackendName, Precision
from pipeline.scheduler.results import Eventual, Result
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model


async def lower(
    steps: Steps, model: Model, prepared: Prepared, backend: BackendName, precision: Precision
) -> Eventual[Lowered]:
    graph, tolerance = prepared.rewritten.artifact, model.tolerance[precision]
    dialect, numerics = TRAITS[backend].dialect, PRECISIONS[precision]
    _require_a_form(model, prepared, precision)
    stage = Lower(
        graph, dialect, precision, TRAITS[backend].is_emulated(precision), skip_passes=model.skip_passes
    )
    if numerics.is_exact:
        return await steps.run(stage, precision=precision, part=dialect)

    _require_telling_samples(model, prepared.samples.info, precision)
    statistics = await calibrate(steps, model, graph, prepared.signature, prepared.samples)
    ranges = statistics.artifact.subfolder("ranges")
    stage = replace(stage, ranges=ranges, keep_float=model.keep_float)
    needs_scheme, chosen = numerics.is_quantized and not prepared.came_quantized, Chosen()
    if needs_scheme and (numerics.activations is None or (prepared.generates and precision == "int8")):
        weights = await _round_weights(steps, model, prepared, ranges, precision)
        stage, chosen = replace(stage, weights=weights.artifact), weights.info or chosen
        if tolerance.search and stage.emulated and not prepared.generates and not chosen.rejection:
            stage = replace(stage, audition=await _audition(steps, model, prepared, ranges, precision))
    elif needs_scheme or (tolerance.search and not prepared.came_quantized):
        audition = await _audition(steps, model, prepared, ranges, precision)
        if needs_scheme:
            method, percentile = model.calibration.method, model.calibration.percentile
            kernels = TRAITS[backend].kernels
            quantize = Quantize(
                graph, statistics.artifact, audition, precision, kernels, method, percentile, model.keep_float
            )
            scheme = await steps.run(quantize, precision=precision, part=kernels.name)
            stage, chosen = replace(stage, scheme=scheme.artifact), scheme.info or chosen
        if audition.tolerance and not chosen.rejection:
            stage = replace(stage, audition=audition)

    lowered = await steps.run(stage, precision=precision, part=dialect)
    if not lowered.info:
        return lowered
    info = replace(lowered.info, style=chosen.style, rejection=chosen.rejection or lowered.info.rejection)
    if statistics.info and has_calibration_data(model, prepared.samples) and not prepared.came_quantized:
        info = replace(info, calibration_samples=statistics.info.samples)
    share = info.quantized_share if needs_scheme else info.narrow_share
    if not info.rejection and share is not None and share < tolerance.min_quantized_share:
        # The limit binds only the search, and little of a model may be able to take the precision at all.
        warning = f"Only {share:.1%} of the work is in {precision}. The run's layers.arrow says why."
        info = replace(info, warnings=[*info.warnings, warning])
    return Result(lowered.artifact, info)


async def _round_weights(
    steps: Steps, model: Model, prepared: Prepared, ranges: Artifact, precision: Precision
) -> Eventual[Chosen]:
    graph, samples = prepared.rewritten.artifact, prepared.samples.artifact.subfolder("calibration")
    stage = RoundWeights(graph, prepared.signature, ranges, samples, precision, model.keep_float)
    if (tolerance := model.tolerance[precision]).search:
        metric = (
            await steps.code(tolerance.metric.function, tolerance.metric.args) if tolerance.metric else None
        )
        stage = replace(
            stage,
            tolerance=prepared.limits(model, precision),
            logits=prepared.logits,
            metric=metric,
            is_alone=prepared.name == ONLY_GRAPH,
            aim=(aim := _aim(model, prepared, precision)),
            labels=_calibration_labels(prepared) if aim else None,
        )
    return await steps.run(stage, precision=precision)


def _require_a_form(model: Model, prepared: Prepared, precision: Precision) -> None:
    if prepared.came_quantized and precision != PREQUANTIZED.name:
        raise ModelError(
            f"{model.name} is already quantized, so it has no {precision} form",
            f"Set `precisions: [{PREQUANTIZED.name}]` for it.",
        )
    is_made_up = prepared.samples.info and prepared.samples.info.validation_data == "random"
    if prepared.generates and is_made_up and not PRECISIONS[precision].is_exact:
        raise ModelError(
            f"{precision} cannot be proved on made-up inputs: {model.name} generates, and has no data",
            "Give real texts, recordings or images under `data`.",
        )
    is_float = prepared.exported.info and not prepared.came_quantized
    if is_float and PRECISIONS[precision].is_quantized and not has_calibration_data(model, prepared.samples):
        raise ModelError(
            f"{precision} needs calibration data, and {model.name} has none",
            "Give real samples under `data: {calibration: ...}`. Random inputs would give wrong scales.",
        )


def _require_telling_samples(model: Model, samples: Sampled | None, precision: Precision) -> None:
    """What a narrow type loses depends on the inputs' values, and shows in how the outputs vary with them."""
    if samples and (names := samples.undescribed_inputs):
        raise ModelError(
            f"{precision} cannot be proved on made-up inputs: {model.name} has no data, "
            f"and nothing says what values {', '.join(names)} takes",
            "Give real samples under `data`, or give each input a `range: [lowest, highest]`.",
        )
    if samples and samples.has_one_sample:
        raise ModelError(
            f"{precision} cannot be proved on the one validation sample that {model.name} has",
            "Give more data: it takes two that differ to see whether the outputs still follow the inputs.",
        )


async def _audition(
    steps: Steps, model: Model, prepared: Prepared, ranges: Artifact, precision: Precision
) -> Audition:
    has_data = has_calibration_data(model, prepared.samples)
    tried_on = CALIBRATION_CALLS if prepared.generates else "calibration"
    folders = (tried_on, "calibration-shapes") if has_data else ("validation", "shapes")
    samples, corners = map(prepared.samples.artifact.subfolder, folders)
    aim = _aim(model, prepared, precision)
    labels = _calibration_labels(prepared) if aim else None
    stage = Rehearse(prepared.rewritten.artifact, prepared.signature, ranges, samples, corners, labels)
    tolerance = model.tolerance[precision]
    if not tolerance.search and model.calibration.method != "auto":
        return Audition((await steps.run(replace(stage, corners=None), part="one batch")).artifact)
    rehearsal = (await steps.run(stage)).artifact
    metric = await steps.code(tolerance.metric.function, tolerance.metric.args) if tolerance.metric else None
    return Audition(rehearsal, prepared.limits(model, precision), prepared.logits, metric, aim)


def _aim(model: Model, prepared: Prepared, precision: Precision) -> Aim | None:
    """Without calibration data the search runs on samples that gate the score, so it must not aim at it."""
    may_aim = model.tolerance[precision].search and has_calibration_data(model, prepared.samples)
    if not (may_aim and prepared.exam) or prepared.generates or model.quality.max_drop is None:
        return None
    return Aim(prepared.exam.questions.scoring, model.quality.max_drop)


def _calibration_labels(prepared: Prepared) -> Artifact | None:
    labels = prepared.exam and prepared.exam.labelled.artifact.subfolder("calibration")
    return labels if labels and (labels.files or labels.pending) else None
