"""The `Steps` of one model: each stage that the recipe asks for, with a report row for it."""

import asyncio
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from pipeline.conversion.context import StageFailedError, StartOverError, Taken
from pipeline.core.errors import FleetError
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.core.variants import Precision
from pipeline.fleet.discretion import hiding_args
from pipeline.fleet.reasons import why_it_runs
from pipeline.reports.rows import SHARED_WITH, LayerRow, Outcome, StageRow, VariantRow
from pipeline.scheduler.execution import Failure
from pipeline.scheduler.history import History, PastStage
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.inputs.fetch_stage import Fetch, Fetched
from pipeline.scheduler.jobs import Job, Pin
from pipeline.scheduler.resolver import Resolution, Resolver
from pipeline.scheduler.results import Eventual, Result, StageRecord
from pipeline.scheduler.stage import Stage
from pipeline.store.artifact import Artifact, digest_of
from pipeline.zoo.schema import Model

T = TypeVar("T")


class Observer(Protocol):
    def stage_started(self, label: str) -> None: ...

    async def stage_ended(self, label: str, row: StageRow, log: str, work: str | None) -> None:
        """Stages with the same `work` share one result."""

    def variant_ended(self, row: VariantRow, layers: list[LayerRow]) -> None: ...

    def model_retired(self, model: str, variants: int) -> None:
        """It is left out, so none of its variants ends."""


class _Slot(NamedTuple):
    """A stage's place in a model's conversion, the same from run to run."""

    model: str
    target: str | None
    precision: Precision | None
    graph: str | None
    stage: str
    part: str

    def __str__(self) -> str:
        subject = "/".join(filter(None, (self.model, self.target, self.precision)))
        return " ".join(filter(None, (subject, self.graph, self.stage, self.part)))

    def row(self, outcome: Outcome, reason: str | None = None) -> StageRow:
        columns = {name: value for name, value in self._asdict().items() if name != "part"}
        return StageRow(**columns, outcome=outcome, reason=reason)


@dataclass
class _Asked:
    resolution: Resolution
    row: "asyncio.Future[StageRow]" = field(init=False)


@dataclass
class ModelSteps:
    model: Model
    resolver: Resolver
    history: History
    observer: Observer
    priority: int = 0
    graph: str | None = None
    reads: Taken = field(default_factory=Taken)
    _sizes: dict[str, int] = field(default_factory=dict)  # of what was fetched, by part
    _resolutions: list[Resolution] = field(default_factory=list)  # also those since replaced
    _asked: dict[tuple[_Slot, str], _Asked] = field(default_factory=dict)

    @property
    def is_plan(self) -> bool:
        return self.resolver.executor is None

    def for_graph(self, graph: str) -> Self:
        return self if graph == ONLY_GRAPH else replace(self, graph=graph)  # it shares all else with this one

    async def run(
        self,
        stage: Stage[T],
        *,
        target: str | None = None,
        precision: Precision | None = None,
        part: str = "",
        pin: Pin | None = None,
    ) -> Eventual[T]:
        slot = _Slot(self.model.name, target, precision, self.graph, stage.name, part)
        parts = stage.key_parts()
        key = digest_of(parts)
        asked = self._asked.get((slot, key))
        if asked is None or not self.resolver.is_current(asked.resolution):
            model, size = self.model, sum(n for name, n in self._sizes.items() if name.startswith("source"))
            job = Job(stage, key, self.priority, size, model.timeout, pin, **dict(model.resources))
            asked = self._asked[slot, key] = _Asked(self._resolve(slot, job))
            asked.row = asyncio.create_task(self._follow(slot, parts, job, asked))
        row = await asyncio.shield(asked.row)
        resolution = asked.resolution
        result = resolution.task.result()
        if isinstance(result, Result) and result.seen:
            self.reads.observed[stage.name, self.graph or "", part] = result
        if not isinstance(result, Failure):
            return result
        if self._can_recover(resolution, result):
            raise StartOverError
        if result.kind == "unschedulable":
            self.resolver.forget(resolution)  # the same stage may yet run elsewhere
        raise StageFailedError(stage.name, result, row.log)

    def ran_before(self, stage: Stage) -> bool:
        """With a result that may still stand."""
        record = None if self.resolver.force else self.history.find(digest_of(stage.key_parts()))
        is_unseen = isinstance(record, StageRecord) and record.seen and record.seen.unseen
        return record is not None and not is_unseen

    async def has(self, pin: Pin) -> bool:
        return self.resolver.executor is not None and await self.resolver.executor.has(pin)

    async def skip(
        self, stage: str, reason: str, *, target: str, precision: Precision, log: str = ""
    ) -> str | None:
        slot = _Slot(self.model.name, target, precision, self.graph, stage, "")
        await self._report(slot, row := slot.row("skipped", reason), log)
        return row.log

    async def listing(self, uri: str, part: str) -> Fetch:
        return await self._listed(self.resolver.listings.files(uri), part)

    async def fetch(self, files: str | Fetch, part: str) -> Eventual[Fetched]:
        listing = await self.listing(files, part) if isinstance(files, str) else files
        self._sizes[part] = listing.size
        result = await self.run(listing, part=part)
        self._sizes[part] = result.artifact.size  # a hub may list no sizes
        # The graphs of one model may read different files of the same data.
        self.reads.fetched[f"{part} of {self.graph}" if self.graph else part] = result.artifact.digest
        return result

    async def code(self, reference: str, args: Mapping[str, Any]) -> Code:
        found = await self._listed(self.resolver.listings.code(reference), "code")
        files = Artifact()
        for position, listing in enumerate(found.folders):
            part = f"code {found.entry.partition(':')[0]}" + (f" {position + 1}" if position else "")
            files = (await self.run(listing, part=part)).artifact | files
        code = Code(files, found.entry, args, found.packages, found.roots)
        self.reads.code[reference] = replace(code, args={})
        return code

    async def finish(self) -> None:
        """Wait for the stages that a failed recipe left running, so that their work is kept and reported."""
        while unfinished := [asked.row for asked in self._asked.values() if not asked.row.done()]:
            await asyncio.wait(unfinished)

    async def _listed(self, listing: Awaitable[T], part: str) -> T:
        try:
            return await asyncio.shield(listing)
        except FleetError as error:
            slot = _Slot(self.model.name, None, None, self.graph, Fetch.name, part)
            await self._report(slot, slot.row("failed", str(error)))
            raise StageFailedError(Fetch.name, Failure("error", str(error))) from error

    def _resolve(self, slot: _Slot, job: Job) -> Resolution:
        label = str(slot)
        on_start = partial(self.observer.stage_started, label)
        self._resolutions.append(self.resolver.resolve(job, label, self.history.find(job.key), on_start))
        return self._resolutions[-1]

    async def _follow(self, slot: _Slot, parts: dict[str, str], job: Job, asked: _Asked) -> StageRow:
        """A shared stage that failed under another's conditions gets a try under ours."""
        while isinstance(await asyncio.shield(asked.resolution.task), Failure):
            if asked.resolution.job.conditions == job.conditions:
                break
            self.resolver.forget(asked.resolution)
            asked.resolution = self._resolve(slot, job)
        resolution = asked.resolution
        row = self._note(slot, parts, resolution)
        shows_log = resolution.owner == str(slot) or isinstance(resolution.task.result(), Failure)
        log = resolution.outcome.log if resolution.outcome and shows_log else ""
        await self._report(slot, row, log, job.identity)
        return row

    async def _report(self, slot: _Slot, row: StageRow, log: str = "", work: str | None = None) -> None:
        hidden = hiding_args(self.model)
        if row.reason and row.outcome != "cached":
            row.reason = hidden(row.reason)
        await self.observer.stage_ended(str(slot), row, hidden(log), work)

    def _note(self, slot: _Slot, parts: dict[str, str], resolution: Resolution) -> StageRow:
        """The row of a stage that has ended, which also enters the model's history."""
        result, label = resolution.task.result(), str(slot)
        row = slot.row("ran")
        stage, outcome, record = resolution.job.stage, resolution.outcome, resolution.record
        is_owner = resolution.owner == label or self.is_plan  # a plan picks the owners once it has every row
        if isinstance(result, Failure):
            row.outcome = "skipped" if result.kind == "unschedulable" else "failed"
            row.reason = result.message
        elif record and not self.resolver.has_made(resolution.job):
            row.outcome, row.saved_s, row.reason = "cached", record.wall_s, "unchanged"
        elif not is_owner or (record and not outcome):
            row.outcome, row.reason = (
                "cached",
                SHARED_WITH + (resolution.owner if outcome else "an earlier stage"),
            )
        elif stage.cacheable:
            why = resolution.objection or why_it_runs(stage, parts, result, self.history.last_in(label))
            row.reason = "--force" if self.resolver.force else why
        if slot.part and row.reason:
            row.reason = f"{slot.part}: {row.reason}"
        if outcome and is_owner:
            for name in ("node", "attempts", "started_at", "wall_s", "cpu_s", "gpu_s", "peak_rss_bytes"):
                setattr(row, name, getattr(outcome, name))
        if record and stage.cacheable:
            long = resolution.long
            self.history.remember(label, PastStage(resolution.job.key, parts, None if long else record, long))
        return row

    def _can_recover(self, failed: Resolution, failure: Failure) -> bool:
        if failure.kind == "changed":
            return self.resolver.remake(failed)
        if failure.kind != "stale":
            return False
        makers = [resolution for resolution in self._resolutions if _made(resolution, failure.digest)]
        if not self.resolver.is_current(failed) or self._mend(makers, failed):
            self.resolver.forget(failed)
            return True
        return False

    def _mend(self, makers: list[Resolution], failed: Resolution) -> bool:
        if any(maker.made_at > failed.asked_at for maker in makers):
            return True  # it has been made again since
        # Several stages may have made one blob. Those taken from the cache are suspected first.
        suspects = [
            maker for maker in makers if not maker.made_at and self.resolver.is_current(maker)
        ] or makers
        return all([self.resolver.remake(maker) for maker in suspects] or [False])


def _made(resolution: Resolution, digest: str) -> bool:
    if resolution.record is None:
        return False
    artifact = resolution.record.artifact
    return digest == artifact.digest or any(digest == blob.sha256 for blob in artifact.files.values())
