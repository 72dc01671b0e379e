"""Whether a cached result still stands, given what a user's code read to make it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from pipeline.scheduler.jobs import Executor, Job, Pin
from pipeline.scheduler.results import Result
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.usercode.facts import Fact, holds
from pipeline.scheduler.usercode.seen import Seen
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import digest_of

_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class Recheck(Stage[list[Fact]]):
    """Asks the machine that would run the code which of the facts no longer hold."""

    name = "recheck"
    cacheable = False

    facts: tuple[Fact, ...]

    def run(self, workspace: Workspace) -> list[Fact]:
        return list(_changed(self.facts))

    def for_the_driver(self, *, workers_share_its_machine: bool) -> Self | None:
        return self if workers_share_its_machine else None


class Rechecker:
    """Each fact is checked once in a run, on the kind of machine that would run its stage now."""

    def __init__(self, executor: Executor | None) -> None:
        self._executor = executor
        self._asked: dict[tuple[Fact, Pin | None], asyncio.Task[set[Fact] | None]] = {}

    async def objection(self, job: Job, seen: Seen) -> str | None:
        """Why the stage has to run again, if it has to."""
        if seen.unseen:
            return f"it runs every time, since its code {' and '.join(seen.unseen)}"
        beside = seen.beside_code_at(job.code_roots)
        if beside is None:
            return "its code has moved"
        changed = await asyncio.to_thread(_changed, beside) if beside else set()
        if seen.facts and not changed:
            if self._executor is None and seen.on_cluster:
                return f"it runs if {_listed(seen.facts, 'or')} has changed, which only a worker can tell"
            found = await self._changed_where_it_runs(job, seen.facts)
            if found is None:
                return "no worker could check what its code read"
            changed = found
        return f"{_listed(changed, 'and')} changed" if changed else None

    async def _changed_where_it_runs(self, job: Job, facts: tuple[Fact, ...]) -> set[Fact] | None:
        # All nodes have one image, so packages alone are no reason to wake a GPU.
        pin = job.pin if any(fact.kind != "package" for fact in facts) else None
        if new := tuple(fact for fact in facts if (fact, pin) not in self._asked):
            asking = asyncio.create_task(self._ask(replace(job, pin=pin), new))
            self._asked |= {(fact, pin): asking for fact in new}
        changed: set[Fact] = set()
        for task in {self._asked[fact, pin] for fact in facts}:
            if (found := await asyncio.shield(task)) is None:
                return None
            changed |= found
        return changed.intersection(facts)

    async def _ask(self, job: Job, facts: tuple[Fact, ...]) -> set[Fact] | None:
        if self._executor is None:
            return await asyncio.to_thread(_changed, facts)
        stage = Recheck(facts)
        small = replace(job, stage=stage, key=digest_of(stage.key_parts()), checkpoint_bytes=0)
        result = (await self._executor.execute(replace(small, cpus=None, memory=None), lambda: None)).result
        return set(result.info) if isinstance(result, Result) else None


def _changed(facts: Iterable[Fact]) -> set[Fact]:
    return {fact for fact in facts if not holds(fact)}


def _listed(facts: Iterable[Fact], conjunction: str) -> str:
    names = sorted(set(map(str, facts)))
    if len(names) > _CHANGES_SHOWN:
        names[_CHANGES_SHOWN:] = [f"{len(names) - _CHANGES_SHOWN:,} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
