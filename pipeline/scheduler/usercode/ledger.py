"""What one stage's code has read so far, and the packages that count as part of that code."""

from dataclasses import dataclass, field

from pipeline.scheduler.usercode.callers import Caller, find_caller, is_library
from pipeline.scheduler.usercode.facts import ABSENT, FOLDER, Allowance, Fact, Kind, UncheckableError, look

_MOST_FACTS = 20_000


@dataclass
class Ledger:
    facts: dict[tuple[Kind, str], Fact] = field(default_factory=dict)
    unseen: set[str] = field(default_factory=set)  # why the stage has to run every time
    imports: set[str] = field(default_factory=set)  # by top-level name
    packages: set[str] = field(default_factory=set)  # the imports that are not our own libraries
    allowance: Allowance = field(default_factory=Allowance)

    def caller(self, *, of_import: bool = False, direct: bool = False) -> Caller | None:
        return find_caller(self.packages, of_import=of_import, direct=direct)

    def note(self, kind: Kind, subject: str, *, if_file: bool = False) -> None:
        """Before the read, so that a change in mid-stage shows in the next run.

        With `if_file`, the path is only a guess, and counts for nothing unless files are there.
        """
        if len(self.facts) > _MOST_FACTS:
            self.unseen.add(f"reads more than {_MOST_FACTS:,} files")
        if self.unseen or (kind, subject) in self.facts:
            return
        try:
            fact = look(kind, subject, self.allowance)
        except UncheckableError as error:
            self.unseen.add(str(error))
            return
        if not (if_file and fact.content in (ABSENT, FOLDER)):
            self.facts[kind, subject] = fact

    def follow(self, name: str) -> None:
        """Count a package as part of the user's code."""
        self.imports.add(name)
        if not is_library(name):
            self.packages.add(name)
