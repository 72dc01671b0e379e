"""Files beside a user's code. The code runs in a copy of its folders, which gets each file when it asks."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.core.errors import ModelError
from pipeline.scheduler.usercode.facts import (
    ABSENT,
    FOLDER,
    Allowance,
    Fact,
    Kind,
    UncheckableError,
    is_output,
    look,
)

MIRROR_NAME = "users-code"
_MOST_BYTES = 128 << 20  # in one answer


class Question(NamedTuple):
    kind: Kind  # a path or a listing
    path: str  # on the driver
    may_read: float  # bytes, for its digest


class Answer(NamedTuple):
    fact: Fact | None  # None for what is neither a file nor a folder
    folders: list[str]
    files: dict[str, tuple[bytes, os.stat_result] | None]  # None where there is too much
    size: int = 0


Ask = Callable[[Question], Answer]


def answer(question: Question) -> Answer:
    """From this machine's disk."""
    path = Path(question.path)
    try:
        fact = look(question.kind, question.path, Allowance(question.may_read))
        if fact.content == ABSENT:
            return Answer(fact, [], {})
        entries = [path, *path.iterdir()] if question.kind == "listing" else [path]
        files = [entry for entry in entries if entry.is_file() and os.access(entry, os.R_OK)]
        size = sum(file.stat().st_size for file in files)
        return Answer(
            fact,
            [str(entry) for entry in entries if entry.is_dir() and (entry == path or not is_output(entry))],
            {str(f): (f.read_bytes(), f.stat()) if size <= _MOST_BYTES else None for f in files},
            size,
        )
    except (OSError, UncheckableError):
        return Answer(None, [], {})


class Mirror:
    """`top` stands for the root of the driver's disk, so that a path with `..` in it works too."""

    def __init__(self, parent: Path, ask: Ask | None) -> None:
        self.top = top = parent / MIRROR_NAME
        self.facts: dict[tuple[Kind, str], Fact] = {}
        self.is_remote = ask is not None  # and not on the driver's own machine
        self._ask = ask or answer
        self._prefixes = tuple({f"{top}/", f"{top.resolve()}/"})
        self._in_key: set[str] = set()
        self._process = os.getpid()

    def original(self, path: str) -> str | None:
        """The driver's name for an absolute path, if that is in the mirror."""
        return next((path[len(prefix) - 1 :] for prefix in self._prefixes if path.startswith(prefix)), None)

    def copy_of(self, original: str) -> Path:
        return self.top / original.lstrip("/")

    def place(self, root: str, files: dict[str, Path]) -> Path:
        """The folder for an import root, with the files that its `import` statements reach."""
        self.copy_of(root).mkdir(parents=True, exist_ok=True)
        for name, file in files.items():
            self._write(f"{root}/{name}", file.read_bytes(), file.stat())
        paths = [Path(root), *(Path(root, name) for name in files)]
        self._in_key |= {str(known) for path in paths for known in (path, *path.parents)}
        return self.copy_of(root)

    def supply(self, kind: Kind, original: str, allowance: Allowance, *, if_file: bool = False) -> None:
        if (kind, original) in self.facts or (kind == "path" and original in self._in_key):
            return
        if self.is_remote and os.getpid() != self._process:
            raise _cannot_send(original, "is read by a process that the code started")
        given = self._ask(Question(kind, original, allowance.size))
        if given.fact is None:
            raise UncheckableError(f"reads {original}, which cannot be copied")
        if if_file and given.fact.content in (ABSENT, FOLDER):
            return
        allowance.take(given.size)
        for folder in given.folders:
            self.copy_of(folder).mkdir(parents=True, exist_ok=True)
        for path, file in given.files.items():
            if file:
                self._write(path, *file)
            elif not self.copy_of(path).exists():
                self._link(path, original)
        self.facts[kind, original] = given.fact  # last, so that a file that was refused is refused again

    def supply_module(self, name: str, folders: list[str], supply: Callable[[Kind, str], None]) -> bool:
        """Whether one of the folders of an import path now has the module."""
        stems = [f"{original}/{name}" for original in map(self.original, folders) if original]
        files = [f"{stem}{end}" for stem in stems for end in ("/__init__.py", ".py")]
        if not self._in_key.isdisjoint(files):
            return True
        for path in (*stems, *files):
            supply("path", path)
        return any(self.copy_of(file).is_file() for file in files)

    def _write(self, original: str, content: bytes, status: os.stat_result) -> None:
        copy = self.copy_of(original)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists():
            draft = self.top / f".{os.getpid()}"  # processes that the code forked share the mirror
            draft.write_bytes(content)
            draft.chmod(status.st_mode)
            os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            draft.replace(copy)

    def _link(self, original: str, asked_for: str) -> None:
        if self.is_remote:
            raise _cannot_send(asked_for, f"is more than {_MOST_BYTES >> 20} MiB")
        self.copy_of(original).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.copy_of(original).symlink_to(original)


def _cannot_send(path: str, reason: str) -> ModelError:
    return ModelError(
        f"{path} cannot be sent to the worker with the code beside it, since it {reason}",
        "Put it where every node can read it, and give that path in `args`.",
    )
