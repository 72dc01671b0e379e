"""Ask the machine that would run a user's code whether what that code read is still the same."""

from dataclasses import dataclass
from typing import Any

from pipeline.scheduler.stage import Stage
from pipeline.scheduler.usercode.facts import Fact, holds
from pipeline.scheduler.workspace import Workspace


@dataclass(frozen=True)
class Recheck(Stage):
    name = "recheck"
    cacheable = False

    facts: tuple[Fact, ...]

    def run(self, workspace: Workspace) -> dict[str, Any]:
        return {"holds": [holds(fact) for fact in self.facts]}
