"""One pass over a zoo: every model, a bounded number at a time, and a row for every variant."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from pipeline.errors import FleetError
from pipeline.planning.calibration import calibrate, has_calibration_data
from pipeline.planning.expansion import Listed
from pipeline.planning.history import History
from pipeline.planning.inputs import describe_inputs
from pipeline.planning.model_steps import ModelSteps, Observer, StageFailedError, StartOverError
from pipeline.planning.prepare import prepare
from pipeline.planning.published import Standing, read_standings
from pipeline.planning.release import Release, ThisRun
from pipeline.planning.resolver import Resolver
from pipeline.planning.steps import Prepared
from pipeline.planning.variant import RejectedError, VariantRecipe
from pipeline.reports.rows import LayerRow, VariantRow
from pipeline.stages.execution import failure_of
from pipeline.store.artifact import Artifact, Result
from pipeline.variants import Variant
from pipeline.zoo.schema import Model

log = logging.getLogger(__name__)
_STILL_DEPLOYED = "The current release has these same files and is still deployed: consider a rollback."
_MAX_STARTS = 100  # the resolver bounds remakes; this only guards against a loop that it does not see


class FleetObserver(Observer, Protocol):
    def variant_ended(self, row: VariantRow, layers: list[LayerRow]) -> None: ...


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
        self.observer = observer
        self.run = run
        self.variants = variants_of(listed.model)
        self._preparing: asyncio.Task[Prepared] | None = None

    async def convert(self) -> None:
        store = self.resolver.cache.store
        try:
            if self.listed.error:
                raise self.listed.error
            history, standings = await asyncio.to_thread(self._read_past)
        except Exception as error:
            cause = failure_of(error).message
            for variant in self.variants:
                row = VariantRow(**variant._asdict(), status="failed", failed_stage="fetch", error=cause)
                self.observer.variant_ended(row, [])
            return
        steps = ModelSteps(self.listed.model, self.priority, self.resolver, history, self.observer)
        rows = await asyncio.gather(
            *(self._convert(steps, variant, standings.get(variant)) for variant in self.variants)
        )
        await steps.finish()
        if self.resolver.executor is None:
            return
        try:
            if any(row.ok and _pointer_moved(row, standings.get(row.variant)) for row in rows):
                await asyncio.to_thread(read_standings, store, self.variants, history)  # spares the next run
            if history.changed(complete=all(row.ok for row in rows)):
                await asyncio.to_thread(history.save)
        except FleetError as error:
            log.warning("The next run will look up %s more slowly: %s", self.listed.model.name, error)

    def _read_past(self) -> tuple[History, dict[Variant, Standing]]:
        history = History(self.resolver.cache, self.listed.model.name)
        return history, read_standings(self.resolver.cache.store, self.variants, history)

    async def _convert(self, steps: ModelSteps, variant: Variant, standing: Standing | None) -> VariantRow:
        for _ in range(_MAX_STARTS):
            recipe = VariantRecipe(steps, variant, self.resolver.zoo.targets[variant.target])
            try:
                await self._attempt(recipe, standing)
            except StartOverError:
                self._preparing = None
                recipe.row.error = "Its inputs kept changing or vanishing during the run. Run again."
                continue
            except Exception as error:
                self._record(recipe, error)
                if isinstance(error, RejectedError) and standing and _holds(standing, recipe.judged):
                    recipe.row.error = f"{_STILL_DEPLOYED} {error}"
            break
        layers = [LayerRow(**variant._asdict(), **layer) for layer in recipe.layers]
        self.observer.variant_ended(recipe.row, layers)
        return recipe.row

    async def _attempt(self, recipe: VariantRecipe, standing: Standing | None) -> None:
        recipe.refuse_the_impossible()
        self._preparing = self._preparing or asyncio.create_task(
            prepare(recipe.steps, self.listed.model, partial(self._calibrate_early, recipe.steps))
        )
        try:
            prepared = await asyncio.shield(self._preparing)
        finally:
            recipe.row.inputs = describe_inputs(recipe)
        await Release(recipe, await recipe.make(prepared), standing, self.run).settle()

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


def _holds(standing: Standing, judged: Artifact) -> bool:
    return all(
        standing.files.get(path, {}).get("sha256") == blob.sha256 for path, blob in judged.files.items()
    )


def _pointer_moved(row: VariantRow, before: Standing | None) -> bool:
    return before is None or (row.release, row.status) != (
        f"{row.variant.folder}/{before.current.release}",
        before.current.status,
    )
