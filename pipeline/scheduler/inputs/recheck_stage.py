"""Ask the machine that would run a user's code whether what that code read is still the same."""

from dataclasses import dataclass
from typing import Self

from pipeline.scheduler.stage import Stage
from pipeline.scheduler.usercode.facts import Fact, holds
from pipeline.scheduler.workspace import Workspace


@dataclass(frozen=True)
class Recheck(Stage[list[bool]]):
    name = "recheck"
    cacheable = False

    facts: tuple[Fact, ...]

    def run(self, workspace: Workspace) -> list[bool]:
        return [holds(fact) for fact in self.facts]

    def for_the_driver(self, *, workers_share_its_machine: bool) -> Self | None:
        return self if workers_share_its_machine else None
