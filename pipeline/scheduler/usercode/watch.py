"""Watching a user's code while one stage runs: what it imports, and which variables it reads."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from pipeline.core.installed import places_of
from pipeline.scheduler.usercode import hooks, importing, native, traces
from pipeline.scheduler.usercode.beside import Mirror
from pipeline.scheduler.usercode.callers import REMOTE_CODE, is_users_code
from pipeline.scheduler.usercode.facts import Allowance, look
from pipeline.scheduler.usercode.ledger import Ledger
from pipeline.scheduler.usercode.paths import Paths, absolute
from pipeline.scheduler.usercode.seen import Seen

_SET_FOR_EACH_STAGE = ("CUDA_VISIBLE_DEVICES", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# A worker has these from Ray or from us. They count only where the user's own code asks for them.
_SET_FOR_WORKERS = ("RAY_", "CONVERT_FLEET_", "PYTHON", "HF_HUB_DISABLE_", "TOKENIZERS_PARALLELISM", "LD_")
_CLOCK = ("today", "now", "utcnow", "strftime", "localtime", "gmtime")


class Watch:
    """`hooks` tells it, and its `paths`, of each event."""

    def __init__(self, mirror: Mirror, ours: Iterable[Path]) -> None:
        self.mirror = mirror
        self._ledger = Ledger()
        self.paths = Paths(self._ledger, mirror, ours)
        self._named_by_user: set[str] = set()  # what the user's own code imports, which may be beside it
        self._local: set[str] = set()  # what was
        self._variables_before: dict[str, str | None] = {}
        self._names_a_url = self._reads_the_date = False

    @contextmanager
    def over(self) -> Iterator[None]:
        """A block in which a user's code may run."""
        if self.paths.started_in:
            yield
            return
        traces.code_has_run = True
        self.paths.started_in, modules_before = str(Path.cwd()), set(sys.modules)
        try:
            with hooks.listening(self):
                yield
        finally:
            self._restore(modules_before)
            self.paths.started_in = ""
            if self.paths.refusal:  # even if the code caught it
                raise self.paths.refusal

    def calling(self, entry: str, args: Mapping[str, Any], folders: Sequence[Path]) -> None:
        top_level = entry.partition(":")[0].partition(".")[0]
        with hooks.deaf():
            self._named_by_user.add(top_level)
            self._ledger.follow(top_level)
            for text in filter(native.may_be_path, native.texts_in(args)):
                self._names_a_url |= native.is_url(text)
                self.paths.named(text, folders)

    def seen(self, roots: Sequence[str]) -> Seen:
        ledger = self._ledger
        for name in sorted(ledger.packages - self._local):
            ledger.facts["package", name] = look("package", name, Allowance())
        self.paths.disregard_own_writes()
        facts, beside = tuple(ledger.facts.values()), tuple(self.mirror.facts.values())
        unseen = ledger.unseen | {f"imports {name}" for name in ledger.imports & native.DATABASE_CLIENTS}
        if self._names_a_url and ledger.imports & native.URL_READERS:
            unseen.add("may read from a URL")
        if self._reads_the_date and any(fact.is_data for fact in (*facts, *beside)):
            unseen.add("may choose its files by the date")
        if unseen:
            return Seen(unseen=tuple(sorted(unseen)))
        return Seen(facts, beside, (), tuple(roots), self.mirror.is_remote)

    def executed(self, code: CodeType) -> None:
        file = getattr(code, "co_filename", "<")
        if not (getattr(code, "co_name", "") == "<module>" and is_users_code("", file)):
            return
        caller = self._ledger.caller(of_import=True)
        if not (caller and (caller.is_users or self._ledger.packages or REMOTE_CODE in file)):
            return
        self.paths.read("path", file, by=caller)
        self._reads_the_date |= not native.names_in(code).isdisjoint(_CLOCK)
        for text in native.texts_in(code):
            self._names_a_url |= native.is_url(text) and not text.startswith("http")
        for text in native.files_named_in(code):
            self.paths.guess(text)
            self.paths.guess(f"{Path(file).parent}/{text}")

    def seeking(self, module: str, folders: Sequence[str] | None) -> None:
        top_level = module.partition(".")[0]
        if top_level not in self._named_by_user:
            return
        places = {absolute(folder): folder for folder in (sys.path if folders is None else folders)}
        if self.mirror.supply_module(module.rpartition(".")[2], list(places), self.paths.supply):
            self._local.add(top_level)
        for place, folder in places.items():
            if self.mirror.original(place):
                sys.path_importer_cache.pop(folder, None)  # it holds a listing from before

    def imported(self, top_level: str) -> None:
        if caller := self._ledger.caller(of_import=True, direct=True):
            self._ledger.follow(top_level)
            if not caller.package:
                self._named_by_user.add(top_level)

    def unpickled(self, module: str) -> None:
        self._ledger.follow(module.partition(".")[0])

    def variable_read(self, name: Any) -> None:
        if not (isinstance(name, str | bytes) and (caller := self._ledger.caller(direct=True))):
            return
        name = os.fsdecode(name)
        if name in _SET_FOR_EACH_STAGE or (caller.package and name.startswith(_SET_FOR_WORKERS)):
            return
        self._ledger.note("variable", name)
        traces.variables_read.add(name)
        if not caller.package and native.may_be_path(value := os.environ.get(name, "")):
            self._names_a_url |= native.is_url(value)
            self.paths.guess(value)

    def variable_set(self, name: str) -> None:
        if (caller := self._ledger.caller(direct=True)) and not caller.package:
            self._variables_before.setdefault(name, os.environ.get(name))

    def environment_listed(self) -> None:
        if self._ledger.caller(direct=True):
            self._ledger.unseen.add("reads the whole environment")

    def asked_where_it_is(self, folder: str) -> None:
        if (
            folder == self.paths.started_in
            and (caller := self._ledger.caller(direct=True))
            and not caller.importing
        ):
            self._ledger.note("working directory", "")

    def lost_sight(self, reason: str, *, only_by_user: bool = False) -> None:
        if (caller := self._ledger.caller()) and (caller.is_users or not only_by_user):
            self._ledger.unseen.add(reason)

    def _restore(self, modules_before: set[str]) -> None:
        """For the rest of the stage, which may call another function and has yet to store its result."""
        os.chdir(self.paths.started_in)
        for name, value in self._variables_before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        self._variables_before.clear()
        new = (self._ledger.packages & sys.modules.keys()) - modules_before
        own = {name for name in new if any(is_users_code(name, str(place)) for place in places_of(name))}
        importing.unload({*own, *(self._local & new), REMOTE_CODE})
