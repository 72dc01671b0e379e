"""One pass over a zoo: every model, a bounded number at a time, and a row for every variant."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import PurePath

from pipeline.conversion import recipe
from pipeline.conversion.attempt import Attempt, Order, PreparedModel, Stop
from pipeline.conversion.context import StartOverError, Steps
from pipeline.conversion.release.inputs import describe_inputs
from pipeline.conversion.release.standing import Published, Standing
from pipeline.conversion.release.steps import Settled, ThisRun
from pipeline.conversion.release.withdrawals import checkpoint_of
from pipeline.core.errors import FleetError
from pipeline.core.variants import Variant
from pipeline.fleet.expansion import Listed
from pipeline.fleet.gains import warn_where_nothing_is_gained
from pipeline.fleet.model_steps import ModelSteps, Observer
from pipeline.fleet.published import InService, read_in_service
from pipeline.fleet.recommending import recommend
from pipeline.fleet.variant_rows import layer_rows, variant_row
from pipeline.reports.release_row import checkpoint_name
from pipeline.reports.rows import VariantRow
from pipeline.runtime.current import RetiredError
from pipeline.runtime.retirement import is_retired, mark_pointers
from pipeline.scheduler.history import History
from pipeline.scheduler.resolver import Resolver
from pipeline.store import Store
from pipeline.zoo.schema import Model, Zoo

log = logging.getLogger(__name__)
_MODELS_PER_PROCESSOR = 4
_MIN_WINDOW = 16
_MAX_WINDOW = 1024  # the driver holds the state of each model in flight
_LOOK_AGAIN_S = 0.5  # for a window that has grown
_MAX_STARTS = 100  # the resolver bounds remakes; this only guards against a loop that it does not see
_RESTLESS = Stop("failed", "fetch", "Its inputs kept changing or vanishing during the run. Run again.")


def variants_of(model: Model) -> list[Variant]:
    return [
        Variant(model.name, target, precision) for target in model.targets for precision in model.precisions
    ]


def window_for(processors: int) -> int:
    """More models than can run, so that stages wait: those are the demand that makes a cluster grow."""
    return min(max(_MIN_WINDOW, _MODELS_PER_PROCESSOR * processors), _MAX_WINDOW)


async def convert_all(
    zoo: Zoo,
    models: Sequence[Listed],
    resolver: Resolver,
    observer: Observer,
    run: ThisRun,
    window: Callable[[], int],
) -> None:
    """The largest models start first, so that none is left running alone at the end."""
    in_flight: set[asyncio.Task[None]] = set()

    async def wait_for_one(timeout: float | None) -> None:
        done, _ = await asyncio.wait(in_flight, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            in_flight.remove(task)
            task.result()

    try:
        for priority, listed in enumerate(sorted(models, key=lambda listed: -listed.size)):
            while len(in_flight) >= window():
                await wait_for_one(_LOOK_AGAIN_S)
            conversion = _ModelConversion(zoo, listed.model, resolver, observer, run)
            in_flight.add(asyncio.create_task(conversion.convert(priority, listed.error)))
        while in_flight:
            await wait_for_one(None)
    finally:
        for task in in_flight:
            task.cancel()
        await asyncio.gather(*in_flight, return_exceptions=True)


class _ModelConversion:
    def __init__(self, zoo: Zoo, model: Model, resolver: Resolver, observer: Observer, run: ThisRun) -> None:
        self._model, self._resolver, self._observer, self._run = model, resolver, observer, run
        self._orders = [Order(variant, model, zoo.targets[variant.target]) for variant in variants_of(model)]
        self._zoo_name = PurePath(zoo.path).name  # a submitted job's zoo has a new folder each time
        self._preparing: asyncio.Task[PreparedModel] | None = None
        self._fp32_bytes: dict[str, int] = {}  # of what its variants were timed against, by target

    async def convert(self, priority: int, listing_error: FleetError | None) -> None:
        try:
            if listing_error:
                raise listing_error
            history = await asyncio.to_thread(History, self._resolver.cache, self._model.name)
            before = await self._look(history)
        except RetiredError:
            self._observer.model_retired(self._model.name, len(self._orders))
            return
        except Exception as error:
            for order in self._orders:
                row = variant_row(order, Attempt(), Settled(Stop.of(error, "fetch")), {}, self._run.id)
                self._observer.variant_ended(row, [])
            return
        steps = ModelSteps(self._model, self._resolver, history, self._observer, priority)
        rows = await asyncio.gather(*(self._convert(steps, each, before.published) for each in self._orders))
        warn_where_nothing_is_gained(rows, self._fp32_bytes)
        await steps.finish()
        if steps.is_plan:
            return
        try:
            await self._recommend(rows, before, history)
        except FleetError as error:
            for row in rows:
                row.warnings.append(f"The variant to deploy may not have been recorded: {error}")
        try:
            await asyncio.to_thread(history.save, complete=all(row.ok for row in rows))
        except FleetError as error:
            log.warning("The next run will look up %s more slowly: %s", self._model.name, error)

    async def _look(self, history: History) -> InService:
        variants, is_run = variants_of(self._model), self._resolver.executor is not None
        return await asyncio.to_thread(read_in_service, self._run.output, variants, history, may_write=is_run)

    async def _recommend(self, rows: list[VariantRow], found: InService, history: History) -> None:
        standings = found.published.standings
        try:
            if any(row.ok and _pointer_moved(row, standings.get(row.variant)) for row in rows):
                found = await self._look(history)
            if await asyncio.to_thread(recommend, rows, found, self._run, self._zoo_name):
                await self._look(history)  # spares the next run
        except RetiredError:  # while it was converted, so a variant that is new has no mark yet
            await asyncio.to_thread(_finish_retiring, self._run.output, self._model.name)

    async def _convert(self, steps: Steps, order: Order, published: Published) -> VariantRow:
        attempt, settled = Attempt(), Settled(_RESTLESS)
        for _ in range(_MAX_STARTS):
            try:
                attempt, settled = await recipe.convert(
                    steps, order, lambda: self._prepared(steps), published, self._run
                )
            except StartOverError:
                self._preparing = None
                continue
            except Exception as error:
                settled = Settled(Stop.of(error, "publish"))
            break
        if attempt.timed:
            self._fp32_bytes[order.variant.target] = attempt.timed.fp32_bytes
        inputs = {} if order.refusal else describe_inputs(steps.reads, order)
        row = variant_row(order, attempt, settled, inputs, self._run.id)
        row.checkpoint = row.checkpoint or _checkpoint_tried(attempt)
        self._observer.variant_ended(row, layer_rows(order, attempt))
        return row

    async def _prepared(self, steps: Steps) -> PreparedModel:
        if self._preparing is None:
            narrow = any(not (order.numerics.is_exact or order.refusal) for order in self._orders)
            preparing = recipe.prepare(steps, self._model, will_calibrate=narrow and not steps.is_plan)
            self._preparing = asyncio.create_task(preparing)
        return await asyncio.shield(self._preparing)


def _checkpoint_tried(attempt: Attempt) -> str | None:
    if not (attempt.prepared and (fetched := attempt.prepared.source.info)):
        return None
    files = {path: blob.sha256 for path, blob in attempt.prepared.source.artifact.files.items()}
    return checkpoint_name(checkpoint_of(files), fetched.commit)


def _pointer_moved(row: VariantRow, before: Standing | None) -> bool:
    stood = before and (f"{row.variant.folder}/{before.current.release}", before.current.status)
    return (row.release, row.status) != stood


def _finish_retiring(store: Store, model: str) -> None:
    if is_retired(store, model):
        mark_pointers(store, model, retired=True)
