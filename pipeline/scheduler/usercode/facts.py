"""What a file, a folder, a variable or a package was like, and whether it still is."""

import glob
import os
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from pipeline.core.installed import is_installed, places_of
from pipeline.scheduler.cache import BLOBS, RESULTS
from pipeline.store.artifact import digest_of, file_sha256
from pipeline.store.folder import version_of

Kind = Literal["path", "listing", "tree", "package", "variable", "working directory"]
ABSENT, FOLDER = "absent", "folder"
# Some file systems keep times to 2 s, so a newer file could change again and keep its marker.
SETTLED_S = 3
_MOST_FILES = 200_000
_DIGEST_LENGTH = 32

# A worker puts the one that it started with here, since libraries add to `os.environ`.
environment: Mapping[str, str] = os.environ


class UncheckableError(Exception):
    """Says what the code read, in words that follow "its code"."""


class Fact(NamedTuple):
    kind: Kind
    subject: str  # a path, or a name
    content: str | None  # a digest, ABSENT or FOLDER; None for files that were too large to read
    marker: str | None = None  # a digest of the files' sizes and times: while it stands, so does `content`

    @property
    def is_data(self) -> bool:
        is_of_files = self.kind in ("path", "listing", "tree") and self.content not in (ABSENT, FOLDER)
        return is_of_files and not self.subject.endswith(".py")

    def __str__(self) -> str:
        if self.kind == "working directory":
            return "the working directory"
        noun = {"path": "file", "listing": "folder", "tree": "files at"}.get(self.kind, self.kind)
        return f"{noun} {self.subject}"


@dataclass
class Allowance:
    """How much may still be read to get digests. Past that, files count by their sizes and times."""

    size: float = 1 << 30

    def take(self, size: int) -> bool:
        if granted := size <= self.size:
            self.size -= size
        return granted


class _Found(NamedTuple):
    name: str
    path: Path
    status: os.stat_result | None  # None unless it is a file


def look(kind: Kind, subject: str, allowance: Allowance) -> Fact:
    found = _survey(kind, subject)
    if isinstance(found, str):
        return Fact(kind, subject, found)
    statuses = [entry.status for entry in found if entry.status]
    if not allowance.take(sum(status.st_size for status in statuses)):
        return Fact(kind, subject, None, _marker(found))
    has_settled = all(time.time() - status.st_ctime > SETTLED_S for status in statuses)
    return Fact(kind, subject, _content(found), _marker(found) if has_settled else None)


def holds(fact: Fact) -> bool:
    """On this machine."""
    try:
        found = _survey(fact.kind, fact.subject)
    except UncheckableError:
        return False
    if isinstance(found, str):
        return found == fact.content
    return _marker(found) == fact.marker or (fact.content is not None and _content(found) == fact.content)


def is_output(folder: Path) -> bool:
    """Every run changes it, so it is no part of a folder that holds it."""
    return all(os.path.isdir(folder / part) for part in (BLOBS, RESULTS))  # noqa: PTH112 - it never raises


def _survey(kind: Kind, subject: str) -> list[_Found] | str:
    """The files that the fact is about, or else its whole content."""
    if kind == "variable":
        return _digest([subject, environment[subject]]) if subject in environment else ABSENT
    if kind == "working directory":
        return _digest(str(Path.cwd()))
    path = Path(subject)
    try:
        if kind == "path":
            return _survey_path(path)
        if kind == "listing":
            return [_found(name, path / name) for name in sorted(os.listdir(path))]  # noqa: PTH208
        found = list(islice(_package(subject) if kind == "package" else _matches(subject), _MOST_FILES + 1))
    except (OSError, ValueError):
        return ABSENT
    if len(found) > _MOST_FILES:
        raise UncheckableError(f"may read any of the more than {_MOST_FILES:,} files at {subject}")
    return found or ABSENT


def _survey_path(path: Path) -> list[_Found] | str:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        # After `resolve()`, the code opens files under the link's target, and those stay when it is moved.
        return _digest(str(path.readlink())) if path.is_symlink() else FOLDER
    if not stat.S_ISREG(status.st_mode):
        raise UncheckableError(f"reads the pipe or device {path}")
    return [_Found("", path, status)]


def _matches(pattern: str) -> Iterator[_Found]:
    if Path(pattern).exists():
        yield from _under(Path(pattern), "")
    elif "*" in pattern:
        for match in sorted(glob.glob(pattern, recursive=True)):  # noqa: PTH207 - it may be absolute
            yield from _under(Path(match), Path(match).name)


def _package(name: str) -> Iterator[_Found]:
    """All that was installed; of a checkout, which may also hold logs and outputs, only the code."""
    for place in places_of(name):
        found = _under(place, "")
        yield from found if is_installed(place) else (f for f in found if f.path.suffix in (".py", ".so"))


def _under(top: Path, name: str) -> Iterator[_Found]:
    if not top.is_dir():
        yield _found(name, top)
    visited = set()
    for folder, subfolders, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in visited or (
            "cache" in subfolders and folder != str(top) and is_output(Path(folder))
        ):
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        inner = name + folder.removeprefix(str(top))
        yield from (_found(f"{inner}/{file}", Path(folder, file)) for file in sorted(files))


def _found(name: str, path: Path) -> _Found:
    try:
        status = path.stat()
    except OSError:
        return _Found(name, path, None)
    return _Found(name, path, status if stat.S_ISREG(status.st_mode) else None)


def _marker(found: list[_Found]) -> str:
    return _digest([(entry.name, entry.status and version_of(entry.status)) for entry in found])


def _content(found: list[_Found]) -> str:
    return _digest([(entry.name, entry.status and _sha256(entry.path, entry.status)) for entry in found])


def _sha256(file: Path, status: os.stat_result) -> str:
    try:
        if time.time() - status.st_ctime > SETTLED_S:
            return _settled_sha256(file.absolute(), version_of(status))
        return file_sha256(file)
    except OSError:
        return "unreadable"


@lru_cache(maxsize=1 << 15)
def _settled_sha256(file: Path, version: str) -> str:
    return file_sha256(file)


def _digest(value: object) -> str:
    return digest_of(value)[:_DIGEST_LENGTH]
