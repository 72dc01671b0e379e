"""Finding how much faster a variant is than fp32, whether or not the zoo lists fp32."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pipeline.conversion.attempt import Attempt, Made, Order, Prepared, Recorded, Stop
from pipeline.conversion.context import StageFailedError, Steps, all_of
from pipeline.conversion.engine.steps import TargetNodes, build, require_buildable
from pipeline.conversion.precision.steps import lower
from pipeline.conversion.speed.time_stage import GiveUpTiming, Time, Timed, TimeTokens
from pipeline.conversion.validate.generation.record_stage import TRIALS
from pipeline.core.precisions import EXACT
from pipeline.core.wording import first_line
from pipeline.scheduler.stage import plain
from pipeline.store.artifact import Artifact, digest_of
from pipeline.zoo.schema import DEFAULT_TOLERANCES, Tolerance


async def time_against_fp32(steps: Steps, order: Order, attempt: Attempt) -> Attempt:
    """With its timings, if the artifacts ran. The variant has passed, so a failure here is only a warning."""
    graphs = attempt.graphs
    if order.numerics.is_exact or any(made.prepared.came_quantized for made in graphs.values()):
        return attempt
    if attempt.prepared and attempt.prepared.recorded:
        timing = partial(_time_tokens, steps, order, graphs, attempt.prepared.recorded)
        return replace(
            attempt, timed_tokens=await _unless_it_fails(steps, order, list(graphs.values()), timing)
        )

    async def time_graph(steps: Steps, made: Made) -> None:
        made.timed = await _unless_it_fails(steps, order, [made], partial(_time, steps, order, made))

    await all_of(time_graph(steps.for_graph(name), made) for name, made in graphs.items())
    return attempt


async def _unless_it_fails(
    steps: Steps, order: Order, graphs: list[Made], timing: Callable[[], Awaitable[Timed | None]]
) -> Timed | None:
    if not all(made.validated for made in graphs):
        return None
    (_, target, precision), last = order.variant, graphs[-1]
    conditions = digest_of(plain([order.target, order.model.resources, order.model.timeout]))
    giving_up = GiveUpTiming(_as_released(last), last.prepared.rewritten.artifact, conditions)
    if not steps.ran_before(giving_up):
        try:
            return await timing()
        except Exception as error:
            stop = Stop.of(error, Time.name)
        if stop.status == "unschedulable":  # the hardware may be back tomorrow
            return None
        giving_up = replace(giving_up, cause=f"In {stop.stage}: {first_line(stop.message)}")
    with suppress(StageFailedError):
        if cause := (await steps.run(giving_up, target=target, precision=precision)).info:
            last.warnings.append(f"It has no speedup, as it could not be timed against fp32. {cause}")
    return None


async def _time(steps: Steps, order: Order, made: Made) -> Timed | None:
    target, exact = order.target, await _make_fp32(steps, order, made.prepared)
    corners = made.prepared.samples.artifact.subfolder("shapes")
    timed = await TargetNodes(steps, order).run(
        Time(target.backend, _as_released(made), exact, corners, target.gpu, target.labels)
    )
    return timed.info if timed else None


async def _time_tokens(
    steps: Steps, order: Order, graphs: dict[str, Made], recorded: Recorded
) -> Timed | None:
    exact = await all_of(
        _make_fp32(steps.for_graph(name), order, made.prepared) for name, made in graphs.items()
    )
    stage = TimeTokens(
        order.target.backend,
        {name: made.prepared.signature for name, made in graphs.items()},
        {name: _as_released(made) for name, made in graphs.items()},
        dict(zip(graphs, exact, strict=True)),
        recorded.artifact.subfolder(TRIALS),
        order.target.gpu,
        order.target.labels,
    )
    timed = await TargetNodes(steps, order).run(stage)
    return timed.info if timed else None


def _as_released(made: Made) -> Artifact:
    assert made.lowered
    assert made.built
    return made.lowered.artifact | made.built.artifact


async def _make_fp32(steps: Steps, order: Order, prepared: Prepared) -> Artifact:
    """By the very stages of an fp32 variant, which therefore shares them. It is not judged or published."""
    tolerance = {EXACT.name: Tolerance(**DEFAULT_TOLERANCES[EXACT.name])}
    model = order.model.model_copy(update={"tolerance": tolerance})
    order = Order(order.variant._replace(precision=EXACT.name), model, order.target)
    lowered = await lower(steps, model, prepared, order.target.backend, EXACT.name)
    require_buildable(order, lowered)
    built = await build(steps, order, TargetNodes(steps, order), lowered.artifact, prepared.signature)
    return lowered.artifact | built.artifact
