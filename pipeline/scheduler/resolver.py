"""Turning a stage into its result: from this run, from the cache, or by having it run."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from pipeline.core.errors import StoreError
from pipeline.scheduler.cache import Cache, result_path
from pipeline.scheduler.execution import Execution, Failure
from pipeline.scheduler.inputs.listing import Listings
from pipeline.scheduler.inputs.rechecking import Rechecker
from pipeline.scheduler.jobs import Executor, Job
from pipeline.scheduler.results import MANY_FILES, LongRecord, Pending, Result, StageRecord
from pipeline.store.artifact import Artifact, digest_of

_MAX_REMAKES = 2  # of one stage in one run


@dataclass
class Resolution:
    """One stage's way to its result, shared by all who ask for the same key while it is in use."""

    job: Job
    owner: str  # the first to ask, whose row shows the work
    task: "asyncio.Future[Result | Pending | Failure]" = field(init=False)
    asked_at: float = field(default_factory=time.monotonic)
    made_at: float = 0.0  # zero if it came from the cache
    record: StageRecord | None = None
    long: LongRecord | None = None  # what a model's history holds in place of a long `record`
    outcome: Execution | None = None  # None unless it ran in this run
    objection: str | None = None  # why a result with its key could not be used


class Resolver:
    """With no executor it only looks: what is not cached stays pending, and nothing is written."""

    def __init__(
        self, cache: Cache, listings: Listings, executor: Executor | None, *, force: bool = False
    ) -> None:
        self.cache = cache
        self.listings = listings
        self.executor = executor
        self.force = force
        self._resolutions: WeakValueDictionary[str, Resolution] = WeakValueDictionary()
        self._held: list[Resolution] = []  # those with long records, which are read once in a run
        self._made: set[str] = set()
        self._made_by_users_code: dict[str, StageRecord] = {}  # these stand for the rest of the run
        self._rechecker = Rechecker(executor)
        self._distrusted: set[str] = set()
        self._remakes: Counter[str] = Counter()

    def resolve(
        self, job: Job, owner: str, known: StageRecord | LongRecord | None, on_start: Callable[[], None]
    ) -> Resolution:
        resolution = self._resolutions.get(job.identity)
        if resolution is None:
            resolution = self._resolutions[job.identity] = Resolution(job, owner)
            resolution.task = asyncio.create_task(self._settle(resolution, known, on_start))
        return resolution

    def has_made(self, job: Job) -> bool:
        return job.identity in self._made

    def is_current(self, resolution: Resolution) -> bool:
        return self._resolutions.get(resolution.job.identity) is resolution

    def forget(self, resolution: Resolution) -> None:
        if self.is_current(resolution):
            del self._resolutions[resolution.job.identity]

    def remake(self, resolution: Resolution) -> bool:
        """Have the stage run again when next asked for. False if that has been tried enough."""
        stage = resolution.job.stage
        subject = stage.subject or resolution.job.identity
        if not self.is_current(resolution):
            return True
        if self._remakes[subject] >= _MAX_REMAKES:
            return False
        self._remakes[subject] += 1
        self._distrusted.add(resolution.job.identity)
        self.forget(resolution)
        self.listings.forget(stage)
        return True

    def _may_reuse(self, job: Job) -> bool:
        forced = self.force and job.identity not in self._made
        return job.stage.cacheable and not forced and job.identity not in self._distrusted

    async def _settle(
        self, resolution: Resolution, known: StageRecord | LongRecord | None, on_start: Callable[[], None]
    ) -> Result | Pending | Failure:
        last = await self._stored(known.key) if isinstance(known, LongRecord) else known
        result = await self._find_or_make(resolution, last, on_start)
        job, record = resolution.job, resolution.record
        if record and job.stage.files_listed + (record.seen.data_files if record.seen else 0) > MANY_FILES:
            # Equal code in another folder writes its own record under the stage's key.
            key = digest_of(job.identity) if job.code_roots else job.key
            if self.executor and job.code_roots and record is not last:
                with suppress(StoreError):  # the next run then looks under the stage's key
                    await asyncio.to_thread(self.cache.write_record, result_path(key), record)
            resolution.long = LongRecord(key, record.artifact.digest)
            self._held.append(resolution)
        return result

    async def _find_or_make(
        self, resolution: Resolution, known: StageRecord | None, on_start: Callable[[], None]
    ) -> Result | Pending | Failure:
        job = resolution.job
        if self._may_reuse(job):
            resolution.record = await self._standing(resolution, known)
            if resolution.record:
                return resolution.record.result_as(job.stage.info_type)
        if self.executor is None:
            return await asyncio.to_thread(job.stage.foresee) or Pending(Artifact(pending=job.key))
        if job.identity in self._distrusted and (damaged := known or await self._stored(job.key)):
            # A blob that is there is not stored again, and any of this result's may be corrupt.
            await asyncio.to_thread(self.cache.drop_damaged, damaged.artifact)
        outcome = resolution.outcome = await self.executor.execute(job, on_start)
        resolution.made_at = time.monotonic()
        if isinstance(outcome.result, Result):
            resolution.record = StageRecord.of(outcome.result, outcome.wall_s)
            self._made.add(job.identity)
            if job.code_roots or outcome.result.seen:
                self._made_by_users_code[job.identity] = resolution.record
            self._distrusted.discard(job.identity)
        return outcome.result

    async def _standing(self, resolution: Resolution, known: StageRecord | None) -> StageRecord | None:
        """The model's own record, or else the one in the cache, if what was read to make it is unchanged."""
        job = resolution.job
        if job.identity in self._made:
            return self._made_by_users_code.get(job.identity) or await self._stored(job.key)
        if job.stage.trusted_for_s is not None:
            resolution.objection = await self._doubt_about_workers(job, job.stage.trusted_for_s)
            # The latest answer holds for every model, whatever each one's own last run found.
            return None if resolution.objection else await self._stored(job.key) or known
        if known and await self._stands(resolution, known):
            return known
        stored = await self._stored(job.key)
        return stored if stored and await self._stands(resolution, stored) else None

    async def _doubt_about_workers(self, job: Job, trusted_for_s: float) -> str | None:
        if self.executor is None or not self.executor.is_cluster:
            return None
        if job.pin is None or await self.executor.has(job.pin):
            return "a worker is there to be asked"
        entry = await asyncio.to_thread(self.cache.store.stat, result_path(job.key))
        if entry is None or time.time() - entry.modified > trusted_for_s:
            return f"no worker has been asked in the last {trusted_for_s / 86400:g} days"
        return None

    async def _stands(self, resolution: Resolution, record: StageRecord) -> bool:
        objection = await self._rechecker.objection(resolution.job, record.seen) if record.seen else None
        resolution.objection = resolution.objection or objection
        return not objection

    async def _stored(self, key: str) -> StageRecord | None:
        return await asyncio.to_thread(self.cache.read_record, result_path(key), StageRecord)
