"""What one stage's code has read so far, and the packages that count as part of that code."""

import sys
from dataclasses import dataclass, field

from pipeline.scheduler.usercode import importing
from pipeline.scheduler.usercode.callers import Caller, find_caller, is_library
from pipeline.scheduler.usercode.facts import ABSENT, FOLDER, Allowance, Fact, Kind, UncheckableError, look

_MOST_FACTS = 20_000


@dataclass
class _Reads:
    facts: dict[tuple[Kind, str], Fact] = field(default_factory=dict)
    unseen: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # by top-level name


# What each package read as it was imported, which it does only once in a process.
_on_import: dict[str, _Reads] = {}


@dataclass
class Ledger(_Reads):
    packages: set[str] = field(default_factory=set)  # the imports that are not our own libraries
    allowance: Allowance = field(default_factory=Allowance)

    def caller(self, *, of_import: bool = False, direct: bool = False) -> Caller | None:
        return find_caller(self.packages, of_import=of_import, direct=direct)

    def note(self, caller: Caller, kind: Kind, subject: str, *, if_file: bool = False) -> None:
        """Before the read, so that a change in mid-stage shows in the next run.

        With `if_file`, the path is only a guess, and counts for nothing unless files are there.
        """
        if len(self.facts) > _MOST_FACTS:
            self.unseen.add(f"reads more than {_MOST_FACTS:,} files")
        if self.unseen and not caller.importing:
            return
        try:
            fact = self.facts.get((kind, subject)) or look(kind, subject, self.allowance)
        except UncheckableError as error:
            self.lose_sight(caller, str(error))
            return
        if if_file and fact.content in (ABSENT, FOLDER):
            return
        self.facts[kind, subject] = fact
        if caller.importing:
            _on_import[caller.importing].facts[kind, subject] = fact
        elif caller.package:
            importing.patchers.append(caller.package)  # it may keep what it read, and not read it again

    def lose_sight(self, caller: Caller, reason: str) -> None:
        self.unseen.add(reason)
        if caller.importing:
            _on_import[caller.importing].unseen.add(reason)
        importing.patchers.append(reason)  # the next stage would use a kept connection unheard

    def follow(self, name: str, importer: str | None = None) -> None:
        """Count a package as part of the user's code."""
        self.imports.add(name)
        if importer:
            _on_import[importer].imports.add(name)
        if name in self.packages or is_library(name):
            return
        self.packages.add(name)
        if name not in sys.modules or name not in _on_import:
            _on_import[name] = _Reads()
        self.facts |= _on_import[name].facts
        self.unseen |= _on_import[name].unseen
        for other in list(_on_import[name].imports):
            self.follow(other)

    def note_package(self, name: str) -> None:
        """As this process imported it, even if its files have changed since."""
        remembered = _on_import[name].facts
        if ("package", name) not in remembered:
            remembered["package", name] = look("package", name, Allowance())
        self.facts["package", name] = remembered["package", name]
