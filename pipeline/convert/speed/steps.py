"""Finding how much faster a variant is than fp32, whether or not the zoo lists fp32."""

from contextlib import suppress
from dataclasses import replace

from pipeline.convert.attempt import Made, Order, Prepared, Stop
from pipeline.convert.context import StageFailedError, Steps
from pipeline.convert.engine.steps import TargetNodes, build, require_buildable
from pipeline.convert.precision.steps import lower
from pipeline.convert.speed.time_stage import GiveUpTiming, Time, Timed
from pipeline.core.precisions import EXACT
from pipeline.core.wording import first_line
from pipeline.scheduler.stage import plain
from pipeline.store.artifact import Artifact, digest_of
from pipeline.zoo.schema import DEFAULT_TOLERANCES, Tolerance


async def time_against_fp32(steps: Steps, order: Order, made: Made) -> None:
    """Sets `made.timed`, if the artifact ran. The variant has passed, so a failure here is only a warning."""
    prepared, (_, target, precision) = made.prepared, order.variant
    if (
        order.numerics.is_exact
        or prepared.came_quantized
        or not (made.lowered and made.built and made.validated)
    ):
        return
    variant = made.lowered.artifact | made.built.artifact
    conditions = digest_of(plain([order.target, order.model.resources, order.model.timeout]))
    giving_up = GiveUpTiming(variant, prepared.rewritten.artifact, conditions)
    if not steps.ran_before(giving_up):
        try:
            made.timed = await _time(steps, order, prepared, variant)
            return
        except Exception as error:
            stop = Stop.of(error, Time.name)
        if stop.status == "unschedulable":  # the hardware may be back tomorrow
            return
        giving_up = replace(giving_up, cause=f"In {stop.stage}: {first_line(stop.message)}")
    with suppress(StageFailedError):
        if cause := (await steps.run(giving_up, target=target, precision=precision)).info:
            made.warnings.append(f"It has no speedup, as it could not be timed against fp32. {cause}")


async def _time(steps: Steps, order: Order, prepared: Prepared, variant: Artifact) -> Timed | None:
    target, exact = order.target, await _make_fp32(steps, order, prepared)
    corners = prepared.samples.artifact.subfolder("shapes")
    timed = await TargetNodes(steps, order).run(
        Time(target.backend, variant, exact, corners, target.gpu, target.labels)
    )
    return timed.info if timed else None


async def _make_fp32(steps: Steps, order: Order, prepared: Prepared) -> Artifact:
    """By the very stages of an fp32 variant, which therefore shares them. It is not judged or published."""
    tolerance = {EXACT.name: Tolerance(**DEFAULT_TOLERANCES[EXACT.name])}
    model = order.model.model_copy(update={"tolerance": tolerance})
    order = Order(order.variant._replace(precision=EXACT.name), model, order.target)
    lowered = await lower(steps, model, prepared, order.target.backend, EXACT.name)
    require_buildable(order, lowered)
    built = await build(steps, order, TargetNodes(steps, order), lowered.artifact, prepared.signature)
    return lowered.artifact | built.artifact
