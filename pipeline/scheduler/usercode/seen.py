"""All that a user's code read in one stage, as it is stored with the stage's result."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from pipeline.scheduler.usercode.facts import ABSENT, FOLDER, Fact
from pipeline.store.artifact import digest_of


@dataclass(frozen=True)
class Seen:
    facts: tuple[Fact, ...] = ()  # of the machine that ran the stage
    beside: tuple[Fact, ...] = ()  # of the driver's disk, where the code is kept
    unseen: tuple[str, ...] = ()  # why the stage has to run every time
    roots: tuple[str, ...] = ()  # the code's folders on the driver
    on_cluster: bool = False

    def __bool__(self) -> bool:
        return bool(self.facts or self.beside or self.unseen)

    @cached_property
    def data_files(self) -> int:
        return sum(fact.is_data for fact in (*self.facts, *self.beside))

    @cached_property
    def packages(self) -> set[str]:
        return {_in_short(fact) for fact in self._found() if fact.kind == "package"}

    @cached_property
    def contents(self) -> set[str]:
        """Of all else that was there, wherever that is."""
        return {_in_short(fact) for fact in self._found() if fact.kind != "package"}

    @cached_property
    def digest_of_contents(self) -> str:
        return digest_of(sorted(self.contents))

    def _found(self) -> Iterator[Fact]:
        facts = (fact for fact in (*self.facts, *self.beside) if fact.kind != "working directory")
        return (fact for fact in facts if fact.content not in (ABSENT, FOLDER))

    def beside_code_at(self, roots: Sequence[str]) -> list[Fact] | None:
        """What has to hold for a copy of the code in these folders; None if they are arranged otherwise."""
        if not self.beside or tuple(roots) == self.roots:
            return list(self.beside)

        def moved(path: str) -> str:
            return os.path.normpath(f"{roots[0]}/{os.path.relpath(path, self.roots[0])}")

        if list(map(moved, self.roots)) != list(roots):
            return None
        return [fact._replace(subject=moved(fact.subject)) for fact in self.beside]


def _in_short(fact: Fact) -> str:
    return f"{PurePath(fact.subject).name} {fact.content or fact.marker}"
