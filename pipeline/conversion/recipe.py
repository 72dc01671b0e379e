"""The whole conversion, on one page. Each step is a function in the `steps.py` of its folder.

    once for a model    open ─ describe
    once for a graph           ├─ samples ─ reference
                               ├─ labels ─ predict
                               └─ export ─ rewrite ─ calibrate
    for each variant             lower ─ check ─ build ─ validate ─ golden ─ predict ─ score ─ time ─ release

`labels`, `predict` and `score` run only for a model that is scored on its task.
A model of several graphs also gets a `reference` and a `check` for what its task computes from them together.
A model that generates has one `samples`, from which PyTorch records a few calls of each graph. Its gate is
one more `check` and `validate`, which step all its graphs through the cache.
A key depends on earlier results, so the stages are not known beforehand, and the flow is ordinary async code.
`run` and `plan` both go through it. In a plan, what is not cached is `Pending`, and so is all that follows.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pipeline.conversion.attempt import Attempt, Made, Order, Prepared, PreparedModel, Recorded, Stop
from pipeline.conversion.checkpoint.steps import Opened, describe, open_checkpoint
from pipeline.conversion.context import StageFailedError, Steps, all_of
from pipeline.conversion.data.steps import sample
from pipeline.conversion.engine.steps import (
    TargetNodes,
    build,
    configure,
    require_buildable,
    require_possible,
)
from pipeline.conversion.graph.export.export_stage import Exported
from pipeline.conversion.graph.rewrite_stage import Rewritten
from pipeline.conversion.graph.steps import export, rewrite, with_own_data_file
from pipeline.conversion.precision.calibrate.steps import calibrate, has_calibration_data
from pipeline.conversion.precision.steps import lower
from pipeline.conversion.quality.current import require_a_good_checkpoint
from pipeline.conversion.quality.steps import examine_original, read_labelled, score
from pipeline.conversion.release.golden.steps import golden
from pipeline.conversion.release.holding import require_not_withdrawn
from pipeline.conversion.release.standing import Published
from pipeline.conversion.release.steps import Releaser, Settled, ThisRun
from pipeline.conversion.speed.steps import time_against_fp32
from pipeline.conversion.validate.generation.steps import prove_generation, record_calls
from pipeline.conversion.validate.steps import (
    check,
    check_task,
    reference,
    reference_of_task,
    require_tolerance,
    validate,
)
from pipeline.core.signature import Signature
from pipeline.core.tasks import ONLY_GRAPH, Task, folder_of
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model


async def convert(
    steps: Steps,
    order: Order,
    preparing: Callable[[], Awaitable[PreparedModel]],
    published: Published,
    run: ThisRun,
) -> tuple[Attempt, Settled]:
    """One variant, from its checkpoint to its release. `preparing` is `prepare`, which variants share."""
    releaser, attempt = Releaser(steps, order, published.standings.get(order.variant), run), Attempt()
    try:
        require_possible(order)
        attempt = Attempt(prepared := await preparing())
        require_not_withdrawn(steps, order, prepared, published.withdrawals)
        await require_a_good_checkpoint(
            steps, order, prepared, published.standings, accept_breaking=run.accept_breaking
        )
        attempt = await make(steps, order, prepared)
        if not attempt.stop:
            return attempt, await releaser.release(attempt)
    except Exception as error:
        return attempt, await releaser.leave_current(attempt, error)
    return attempt, await releaser.leave_current(attempt, attempt.stop)


async def prepare(steps: Steps, model: Model, *, will_calibrate: bool = False) -> PreparedModel:
    """What all the variants of a model share: its graphs in float, their samples and their true outputs."""
    opened = await open_checkpoint(steps, model)
    described = await describe(steps, model, opened)
    signatures = described.info.signatures if described.info else {ONLY_GRAPH: None}
    recorded = await record_calls(steps, model, opened, described)  # None unless it generates
    each = partial(_prepare_graph, steps, model, opened, described.artifact, recorded, will_calibrate)
    graphs = await all_of(each(name, takes) for name, takes in signatures.items())
    whole = None if recorded else await reference_of_task(steps, opened, graphs)
    return PreparedModel(opened.fetched, {graph.name: graph for graph in graphs}, whole, recorded)


async def _prepare_graph(
    steps: Steps,
    model: Model,
    opened: Opened,
    described: Artifact,
    recorded: Recorded | None,
    will_calibrate: bool,
    graph: str,
    takes: Signature | None,
) -> Prepared:
    steps, own = steps.for_graph(graph), described.subfolder(folder_of(graph))
    opened, signature = replace(opened, graph=graph), own.subfolder("signature")
    # Before the slow export, so that bad data fails first.
    samples = recorded.calls_of(graph) if recorded else await sample(steps, model, own, graph)
    paper = await read_labelled(steps, model, opened, described, samples.artifact, recorded)

    async def float_graph() -> tuple[Eventual[Exported], Eventual[Rewritten]]:
        exported = await export(steps, model, opened, signature, described.subfolder("architecture"))
        rewritten = await rewrite(steps, model, exported.artifact)
        is_float = exported.info and not exported.info.quantized
        if will_calibrate and is_float and has_calibration_data(model, samples) and not truth.done():
            with suppress(StageFailedError):  # it fails only the variants that go on to ask for it
                await calibrate(steps, model, rewritten.artifact, signature, samples)
        return exported, rewritten

    graphs = asyncio.create_task(float_graph())
    truth = asyncio.create_task(reference(steps, model, opened, signature, samples.artifact))
    exam = asyncio.create_task(examine_original(steps, model, opened, paper))
    await all_of([graphs, truth, exam])
    return Prepared(
        graph, own, takes, samples, *graphs.result(), truth.result(), opened, bool(recorded), exam.result()
    )


async def make(steps: Steps, order: Order, prepared: PreparedModel) -> Attempt:
    """Every graph of the model in one precision for one target. If one of them fails, the variant does."""
    made = await all_of(
        _make_graph(steps.for_graph(name), order.for_graph(name), graph, prepared.task)
        for name, graph in prepared.graphs.items()
    )
    graphs = dict(zip(prepared.graphs, made, strict=True))
    stops = (graph.stop.in_graph(name) for name, graph in graphs.items() if graph.stop)
    attempt = Attempt(prepared, graphs, stop=next(stops, None))
    if not attempt.stop:
        attempt = await (prove_generation if prepared.recorded else check_task)(steps, order, attempt)
    if not attempt.stop:
        attempt = await score(steps, order, attempt)
    return attempt if attempt.stop else await time_against_fp32(steps, order, attempt)


async def _make_graph(steps: Steps, order: Order, prepared: Prepared, task: Task | None) -> Made:
    made, hardware = Made(prepared), TargetNodes(steps, order)
    try:
        lowered = made.lowered = await lower(
            steps, order.model, prepared, order.target.backend, order.variant.precision
        )
        require_buildable(order, lowered)
        lowered = made.lowered = await with_own_data_file(
            steps, prepared.name, lowered, order.variant.precision
        )

        made.checked = await check(steps, order, prepared, lowered.artifact)
        await require_tolerance(steps, order, made)

        built = made.built = await build(steps, order, hardware, lowered.artifact, prepared.signature)

        made.validated = await validate(steps, order, hardware, prepared, lowered.artifact, built.artifact)
        await require_tolerance(steps, order, made)

        made.golden = await golden(steps, order, prepared, lowered.artifact)
        made.configured = await configure(steps, order, task, lowered.artifact, prepared.signature)
    except Exception as error:
        made.stop = Stop.of(error, made.doing)
    made.warnings = hardware.warnings
    return made
