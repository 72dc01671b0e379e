"""All that a user's code read in one stage, as it is stored with the stage's result."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.scheduler.usercode.facts import Fact


@dataclass(frozen=True)
class Seen:
    facts: tuple[Fact, ...] = ()  # of the machine that ran the stage
    beside: tuple[Fact, ...] = ()  # of the driver's disk, where the code is kept
    unseen: tuple[str, ...] = ()  # why the stage has to run every time
    roots: tuple[str, ...] = ()  # the code's folders on the driver
    on_cluster: bool = False

    def __bool__(self) -> bool:
        return bool(self.facts or self.beside or self.unseen)

    def beside_code_at(self, roots: Sequence[str]) -> list[Fact] | None:
        """What has to hold for a copy of the code in these folders; None if they are arranged otherwise."""
        if not self.beside or tuple(roots) == self.roots:
            return list(self.beside)

        def moved(path: str) -> str:
            return os.path.normpath(f"{roots[0]}/{os.path.relpath(path, self.roots[0])}")

        if list(map(moved, self.roots)) != list(roots):
            return None
        return [fact._replace(subject=moved(fact.subject)) for fact in self.beside]
