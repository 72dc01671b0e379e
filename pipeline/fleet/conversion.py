"""One pass over a zoo: every model, a bounded number at a time, and a row for every variant."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pipeline.convert.checkpoint.steps import prepare
from pipeline.convert.context import Prepared
from pipeline.convert.precision.calibrate.steps import calibrate, has_calibration_data
from pipeline.convert.recipe import RejectedError, VariantRecipe
from pipeline.convert.release.deployed import judge_deployed
from pipeline.convert.release.holding import HeldBackError, WithdrawnError, require_not_withdrawn
from pipeline.convert.release.inputs import describe_inputs
from pipeline.convert.release.publishing import Release, ThisRun, keep
from pipeline.core.errors import FleetError
from pipeline.core.variants import Variant
from pipeline.fleet.discretion import Discreet, FleetObserver
from pipeline.fleet.expansion import Listed
from pipeline.fleet.model_steps import ModelSteps, StageFailedError, StartOverError
from pipeline.fleet.published import Published, Standing, read_published
from pipeline.reports.rows import LayerRow, VariantRow
from pipeline.scheduler.execution import failure_of
from pipeline.scheduler.history import History
from pipeline.scheduler.resolver import Resolver
from pipeline.store.artifact import Artifact, Result
from pipeline.zoo.schema import Model

log = logging.getLogger(__name__)
_MAX_STARTS = 100  # the resolver bounds remakes; this only guards against a loop that it does not see


def variants_of(model: Model) -> list[Variant]:
    return [
        Variant(model.name, target, precision) for target in model.targets for precision in model.precisions
    ]


async def convert_all(
    models: Sequence[Listed], resolver: Resolver, observer: FleetObserver, run: ThisRun, window: int
) -> None:
    """The largest models start first, so that none is left running alone at the end."""
    queue = enumerate(sorted(models, key=lambda listed: -listed.size))

    async def take_turns() -> None:
        for priority, listed in queue:
            await _ModelConversion(listed, priority, resolver, observer, run).convert()

    await asyncio.gather(*(take_turns() for _ in range(window)))


class _ModelConversion:
    def __init__(
        self, listed: Listed, priority: int, resolver: Resolver, observer: FleetObserver, run: ThisRun
    ) -> None:
        self.listed = listed
        self.priority = priority
        self.resolver = resolver
        self.observer = Discreet(observer, listed.model)
        self.run = run
        self.variants = variants_of(listed.model)
        self._preparing: asyncio.Task[Prepared] | None = None

    async def convert(self) -> None:
        try:
            if self.listed.error:
                raise self.listed.error
            history, published = await asyncio.to_thread(self._read_past)
        except Exception as error:
            cause = failure_of(error).message
            for variant in self.variants:
                row = VariantRow(**variant._asdict(), status="failed", failed_stage="fetch", error=cause)
                self.observer.variant_ended(row, [])
            return
        steps = ModelSteps(self.listed.model, self.priority, self.resolver, history, self.observer)
        rows = await asyncio.gather(*(self._convert(steps, variant, published) for variant in self.variants))
        await steps.finish()
        if self.resolver.executor is None:
            return
        try:
            if any(row.ok and _pointer_moved(row, published.standings.get(row.variant)) for row in rows):
                await asyncio.to_thread(self._read_published, history)  # spares the next run
            # Stages that are no longer asked for are not worth a write of their own.
            if history.changed(complete=False) and history.changed(complete=all(row.ok for row in rows)):
                await asyncio.to_thread(history.save)
        except FleetError as error:
            log.warning("The next run will look up %s more slowly: %s", self.listed.model.name, error)

    def _read_past(self) -> tuple[History, Published]:
        history = History(self.resolver.cache, self.listed.model.name)
        return history, self._read_published(history)

    def _read_published(self, history: History) -> Published:
        store, is_run = self.resolver.cache.store, self.resolver.executor is not None
        return read_published(store, self.variants, history, may_write=is_run)

    async def _convert(self, steps: ModelSteps, variant: Variant, published: Published) -> VariantRow:
        for _ in range(_MAX_STARTS):
            recipe = VariantRecipe(steps, variant, self.resolver.zoo.targets[variant.target])
            try:
                await self._attempt(recipe, published)
            except StartOverError:
                self._preparing = None
                recipe.row.error = "Its inputs kept changing or vanishing during the run. Run again."
                continue
            except Exception as error:
                self._record(recipe, error)
            break
        layers = [LayerRow(**variant._asdict(), **layer) for layer in recipe.layers]
        self.observer.variant_ended(recipe.row, layers)
        return recipe.row

    async def _attempt(self, recipe: VariantRecipe, published: Published) -> None:
        standing, prepared = published.standings.get(recipe.variant), None
        try:
            prepared = await self._prepare(recipe)
            require_not_withdrawn(recipe, published.withdrawals, prepared)
            await Release(recipe, await recipe.make(prepared), self.run).settle(standing)
        except StartOverError:
            raise
        except Exception as error:
            if isinstance(error, WithdrawnError) and standing and standing.is_whole:
                recipe.row.warnings.append(str(error))
                await keep(recipe, standing, self.run, "rolled back", its_figures=True)
            else:
                self._record(recipe, error)
            if standing:
                is_other_model = isinstance(error, HeldBackError) and error.may_be_other_code
                await judge_deployed(recipe, standing, None if is_other_model else prepared)

    async def _prepare(self, recipe: VariantRecipe) -> Prepared:
        recipe.refuse_the_impossible()
        self._preparing = self._preparing or asyncio.create_task(
            prepare(recipe.steps, self.listed.model, partial(self._calibrate_early, recipe.steps))
        )
        try:
            return await asyncio.shield(self._preparing)
        finally:
            recipe.row.inputs = describe_inputs(recipe)

    async def _calibrate_early(
        self, steps: ModelSteps, graph: Artifact, signature: Artifact, samples: Result
    ) -> None:
        """Only where a variant is sure to ask for it."""
        narrow = (variant for variant in self.variants if variant.precision != "fp32")
        recipes = (VariantRecipe(steps, v, self.resolver.zoo.targets[v.target]) for v in narrow)
        is_needed = has_calibration_data(steps.model, samples) and any(not r.refusal for r in recipes)
        if is_needed and self.resolver.executor:
            with suppress(StageFailedError):  # it fails only the variants that go on to ask for it
                await calibrate(steps, steps.model, graph, signature, samples)

    def _record(self, recipe: VariantRecipe, error: Exception) -> None:
        row = recipe.row
        if isinstance(error, RejectedError):
            row.status, row.failed_stage, row.error = "rejected", error.stage, str(error)
            return
        if not isinstance(error, StageFailedError):
            if not isinstance(error, FleetError):
                log.error("%s failed in an unforeseen way", row.variant, exc_info=error)
            error = StageFailedError(recipe.doing, failure_of(error))
        row.status = "unschedulable" if error.failure.kind == "unschedulable" else "failed"
        row.failed_stage, row.error = error.stage, str(error)
        if error.log:
            row.error += f"\nLog: runs/{self.run.id}/{error.log}"


def _pointer_moved(row: VariantRow, before: Standing | None) -> bool:
    return before is None or (row.release, row.status) != (
        f"{row.variant.folder}/{before.current.release}",
        before.current.status,
    )
