"""Which of the paths that a stage touches are its inputs, and which are its own or the machine's."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.core.errors import FleetError
from pipeline.core.installed import is_installed
from pipeline.scheduler.usercode import native
from pipeline.scheduler.usercode.beside import Mirror
from pipeline.scheduler.usercode.callers import REMOTE_CODE, STANDARD_LIBRARY, USER, Caller, innermost_package
from pipeline.scheduler.usercode.facts import Kind, UncheckableError, is_output
from pipeline.scheduler.usercode.ledger import Ledger

_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/", STANDARD_LIBRARY, f"{Path(__file__).parents[2]}/")
_PATH = str | bytes | os.PathLike  # and not a file descriptor


class Paths:
    def __init__(self, ledger: Ledger, mirror: Mirror, ours: Iterable[Path]) -> None:
        self.started_in = ""  # the working directory, while the user's code may run
        self.refusal: FleetError | None = None
        self._ledger = ledger
        self._mirror = mirror
        self._ours = {str(form) for folder in ours for form in (folder.absolute(), folder.resolve())}
        self._above_ours = {str(parent) for folder in self._ours for parent in Path(folder).parents}
        self._made: set[str] = set()
        self._listed: set[Path] = set()
        self._written: set[str] = set()  # also those that it only added to

    def opened(self, path: Any, flags: int) -> None:
        if not isinstance(path, _PATH):
            return
        if flags & (os.O_TRUNC | os.O_EXCL):
            self.made(path)
        elif flags & os.O_ACCMODE == os.O_WRONLY:
            self._before_writing(absolute(path))
        else:
            self.read("path", path)

    def made(self, path: Any) -> None:
        """From now on it is the stage's own, and no input."""
        self._before_writing(absolute(path))
        self._made.add(absolute(path))

    def made_folder(self, path: Any) -> None:
        if original := self._mirror.original(absolute(path)):
            self.supply("path", original)
        if not Path(absolute(path)).exists():
            self.made(path)

    def read(self, kind: Kind, path: Any, *, by: Caller | None = None, if_file: bool = False) -> None:
        if not isinstance(path, _PATH):
            return
        whole = absolute(path)
        if "/__pycache__" in whole or _is_under(whole, self._made):
            return
        if original := self._mirror.original(whole):
            if kind == "path" or self._ledger.caller():  # Python lists each folder that it imports from
                self.supply(kind, original, if_file=if_file)
        elif not self._is_incidental(kind, whole) and (by or self._ledger.caller()):
            if kind == "listing" and self._has_walked_into_an_output(Path(whole)):
                return
            stays_relative = str(Path.cwd()) == self.started_in  # a later run may start elsewhere
            self._ledger.note(kind, os.fsdecode(path) if stays_relative else whole, if_file=if_file)

    def probed(self, path: Any) -> None:
        """Libraries look around for their own caches and settings, so only the user's looking counts."""
        caller = self._ledger.caller() if isinstance(path, _PATH) else None
        if caller and (caller.is_users or self._mirror.original(absolute(path))):
            self.read("path", path, by=caller)

    def spelled(self, path: str) -> None:
        """A path that native code may be about to open."""
        if (caller := self._ledger.caller()) and caller.is_users and not caller.importing:
            is_sure = path.startswith("/") and path.endswith(native.SUFFIXES)
            self.read("path", path, by=caller, if_file=not is_sure)

    def expanded(self, path: Any) -> None:
        if innermost_package() in native.TABLE_READERS:
            self.opened_natively(path)

    def opened_natively(self, path: Any) -> None:
        """A file, a pattern, or a folder that is read as a whole."""
        caller, text = self._ledger.caller(), os.fsdecode(path)
        if not (caller and caller.is_users and native.may_be_path(text)) or native.is_url(text):
            return
        whole = absolute(text)
        if self._mirror.original(whole):
            start, star, rest = whole.partition("*")
            top = Path(start.rpartition("/")[0] if star else whole)
            self._supply_all(top, deep=not star or "/" in rest)
        else:
            self.read(
                "tree" if "*" in text or Path(whole).is_dir() else "path", text, by=caller, if_file=True
            )

    def guess(self, text: str) -> None:
        """Only a file that is there counts: any other text may be a secret."""
        is_pattern = "*" in text and text.endswith(native.SUFFIXES)
        kind: Kind = "tree" if is_pattern and not self._mirror.original(text) else "path"
        self.read(kind, text, by=USER, if_file=True)

    def named(self, text: str, code_folders: Iterable[Path]) -> None:
        """An argument, which may be a file, a folder or a pattern."""
        path = os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111 - Path's raises for `~x`
        self._ledger.note("tree", path, if_file=True)
        for folder in code_folders if Path(path).suffix and not path.startswith("/") else ():
            self.guess(f"{folder}/{path}")

    def disregard_own_writes(self) -> None:
        """A log or a cache that an argument names is no reason to run again."""
        for kind, subject in list(self._ledger.facts):
            if kind == "tree" and any(_is_under(path, {absolute(subject)}) for path in self._written):
                del self._ledger.facts[kind, subject]
                if Path(subject).is_dir():
                    self._ledger.note(kind, subject, if_file=True)

    def supply(self, kind: Kind, original: str, *, if_file: bool = False) -> None:
        try:
            self._mirror.supply(kind, original, self._ledger.allowance, if_file=if_file)
        except UncheckableError as error:
            self._ledger.unseen.add(str(error))
        except FleetError as error:
            if not if_file:
                self.refusal = error
                raise

    def _supply_all(self, copy: Path, *, deep: bool = True) -> None:
        self.read("path", copy)
        if copy.is_dir():
            self.read("listing", copy)
            for folder in filter(Path.is_dir, copy.iterdir()) if deep else ():
                self._supply_all(folder)

    def _before_writing(self, path: str) -> None:
        self._written.add(path)
        if original := self._mirror.original(path):
            self.supply("path", str(Path(original).parent))
            if Path(path).is_symlink():  # the user's own file stays as it is
                Path(path).unlink()

    def _has_walked_into_an_output(self, folder: Path) -> bool:
        """As a search of the zoo's folder does. What it opens there still counts."""
        self._listed.add(folder)
        return any(top.parent in self._listed and is_output(top) for top in (folder, *folder.parents))

    def _is_incidental(self, kind: Kind, path: str) -> bool:
        if _is_under(path, self._ours) or (kind == "path" and path in self._above_ours):
            return True
        if f"{path}/".startswith(_OF_THE_MACHINE) and not path.startswith("/dev/shm/"):
            return True
        return REMOTE_CODE in path or is_installed(path)


def absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 - it also takes out `..`


def _is_under(path: str, tops: set[str]) -> bool:
    while path and path not in tops:
        path = path.rpartition("/")[0]
    return bool(path)
