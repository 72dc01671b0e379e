"""Recording the truth, measuring a variant against it, and holding the figures to the tolerance."""

from contextlib import suppress
from dataclasses import replace

from pipeline.conversion.attempt import Attempt, Made, Order, Prepared, Stop
from pipeline.conversion.checkpoint.steps import Opened
from pipeline.conversion.context import RejectedError, StageFailedError, Steps
from pipeline.conversion.engine.steps import TargetNodes
from pipeline.conversion.precision.calibrate.steps import has_calibration_data
from pipeline.conversion.validate.check_stage import Check, Evidence, Measured
from pipeline.conversion.validate.diagnose_stage import AT_EXPORT, Diagnose
from pipeline.conversion.validate.export_fault_stage import FindExportFault
from pipeline.conversion.validate.reference_stage import Reference, Referenced
from pipeline.conversion.validate.task_stage import SCORES, CheckTask, TaskReference
from pipeline.conversion.validate.validate_stage import Validate
from pipeline.core.batches import BATCH_FOLDERS
from pipeline.core.tasks import ONLY_GRAPH, TwoTowers
from pipeline.core.wording import some_of
from pipeline.runtime.judging.verdict import judge, judge_measured
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model

MISSES_SHOWN = 3


async def reference(
    steps: Steps, model: Model, opened: Opened, signature: Artifact, samples: Artifact
) -> Eventual[Referenced]:
    stage = Reference(
        **opened.fields,
        signature=signature,
        samples=_held_out(samples),
        outputs=model.outputs,
        logits=tuple(name for name in model.logits if name != SCORES or opened.graph == ONLY_GRAPH),
    )
    return await steps.run(stage)


async def reference_of_task(
    steps: Steps, opened: Opened, graphs: list[Prepared]
) -> Eventual[TwoTowers] | None:
    if len(graphs) == 1:
        return None
    stage = TaskReference(
        **opened.fields,
        samples={graph.name: graph.samples.artifact.subfolder("validation") for graph in graphs},
        answers={graph.name: graph.reference.artifact.subfolder("validation") for graph in graphs},
    )
    return await steps.run(stage)


async def check_task(steps: Steps, order: Order, attempt: Attempt) -> Attempt:
    """Graphs that each pass may still miss together. The user's metric has judged each of them already."""
    if not (whole := attempt.prepared and attempt.prepared.whole):
        return attempt
    measured = {name: made.validated or made.checked for name, made in attempt.graphs.items()}
    stage = CheckTask(
        whole.info or TwoTowers(1),  # in a plan, `reference` is then pending too
        {name: result.artifact for name, result in measured.items() if result},
        whole.artifact,
    )
    checked = await steps.run(stage, target=order.variant.target, precision=order.variant.precision)
    limits = replace(order.tolerance.limits, metric=None)
    missed = judge_measured(checked.info.metrics, limits) if checked.info else []
    reason = (
        f"Its graphs pass one by one, but together they miss the {order.variant.precision} tolerance: "
        f"{some_of(missed, MISSES_SHOWN, '; ')}. List some layers in keep_float, or use a wider precision."
    )
    return replace(attempt, task=checked, stop=Stop("rejected", stage.name, reason) if missed else None)


async def gather_evidence(steps: Steps, order: Order, prepared: Prepared) -> Evidence:
    metric = order.tolerance.metric
    code = await steps.code(metric.function, metric.args) if metric else None
    inputs, is_tower = _held_out(prepared.samples.artifact), prepared.name in TwoTowers.graphs
    return Evidence(inputs, prepared.reference.artifact, prepared.logits, code, is_tower)


async def check(steps: Steps, order: Order, prepared: Prepared, graph: Artifact) -> Eventual[Measured] | None:
    """None where running the artifact itself is the whole check."""
    if not order.traits.is_emulated(order.variant.precision):
        return None
    stage = Check(graph, await gather_evidence(steps, order, prepared))
    return await steps.run(stage, precision=order.variant.precision, part=order.traits.dialect)


async def validate(
    steps: Steps, order: Order, hardware: TargetNodes, prepared: Prepared, graph: Artifact, built: Artifact
) -> Eventual[Measured] | None:
    """None if there is no hardware to run the artifact on, and the target allows that."""
    target, variant, evidence = order.target, order.variant, await gather_evidence(steps, order, prepared)
    stage = Validate(target.backend, built, graph, prepared.signature, evidence, target.gpu, target.labels)
    measured = await hardware.run(stage)
    if measured is None:
        reason = f"the cluster has no node with {hardware.pin}, so the engine was not run"
        await steps.skip(stage.name, reason, target=variant.target, precision=variant.precision)
    return measured


async def require_tolerance(steps: Steps, order: Order, made: Made) -> None:
    """Judges what was measured last. No measuring stage has the tolerance in its key, so this is the gate."""
    measured, limits = made.measured, order.limits(generates=made.prepared.generates)
    missed = judge(measured.metrics, limits) if measured else []
    if not (measured and missed and made.lowered):
        return
    reason = f"It misses the {order.variant.precision} tolerance: {some_of(missed, MISSES_SHOWN, '; ')}."
    if made.validated and order.traits.builds:
        reason += f" Its graph passed on the CPU, so the fault is in the build for {measured.validated_on}."
    elif not steps.is_plan:
        with suppress(StageFailedError):  # it is rejected whether or not the cause is found
            reason += f" {await diagnose(steps, order, made.prepared, made.lowered.artifact)}"
    raise RejectedError(Validate.name if made.validated else Check.name, reason)


async def diagnose(steps: Steps, order: Order, prepared: Prepared, lowered: Artifact) -> str | None:
    """Where a graph that missed its tolerance on the CPU first diverges."""
    dialect, precision = order.traits.dialect, order.variant.precision
    limits = order.limits(generates=prepared.generates)
    stage = Diagnose(
        prepared.exported.artifact,
        prepared.rewritten.artifact,
        lowered,
        replace(await gather_evidence(steps, order, prepared), metric=None, keeps_answers=False),
        dialect,
        precision,
        replace(limits, metric=None, min_top1_agreement=None),  # one batch shows neither
        _remedy(order, prepared),
        order.model.skip_passes,
    )
    found = (await steps.run(stage, precision=precision, part=dialect)).info
    if found == AT_EXPORT:
        fault = FindExportFault(
            **prepared.opened.fields,
            signature=prepared.signature,
            exported=prepared.exported.artifact,
            samples=_held_out(prepared.samples.artifact),
            outputs=order.model.outputs,
        )
        with suppress(StageFailedError):
            return f"{found} {(await steps.run(fault, part='export')).info}".strip()
    return found


def _remedy(order: Order, prepared: Prepared) -> str:
    """The data is only to blame where the same graph was tried on other data, and passed."""
    if order.numerics.is_exact or prepared.came_quantized:
        return "Try another backend, or allow more error."
    if not order.tolerance.search:
        return "List such layers in keep_float, or take `search: false` out of the tolerance."
    if not has_calibration_data(order.model, prepared.samples):
        return "List such layers in keep_float, or use a wider precision."
    return (
        "The same graph passed on the calibration data. "
        "Give more of that, and more like the validation data, or list such layers in keep_float."
    )


def _held_out(samples: Artifact) -> Artifact:
    batches = Artifact()
    for folder in BATCH_FOLDERS:
        batches |= samples.subfolder(folder).under(folder)
    return batches
