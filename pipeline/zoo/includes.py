"""The files of a zoo: the main one, and those that `include:` reaches from it."""

import glob
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.errors import ZooError
from pipeline.zoo.defaults import with_defaults
from pipeline.zoo.explain import unknown_key
from pipeline.zoo.locations import local_path
from pipeline.zoo.schema import Settings, ZooFile
from pipeline.zoo.text.parsing import MAX_FILE_BYTES, parse_file
from pipeline.zoo.text.problems import Problems
from pipeline.zoo.text.tree import Entries, Place, Text, listed

MAX_INCLUDE_DEPTH = 8
MAX_TOTAL_BYTES = 8 * MAX_FILE_BYTES
ANCHORS_PREFIX = "x-"


class Included(NamedTuple):
    """One file. Its `defaults` lie over those of the files that include it."""

    entries: Entries
    defaults: Entries


def read_parts(main: Path, problems: Problems) -> list[Included]:
    """The main file first, then the included ones in the order named."""
    try:
        parts = list(_Collector(problems).read(main, Entries(Place(main, 1)), depth=0))
    except OSError as error:
        remedy = "Give the path of a YAML file; `convert-fleet init` writes one."
        if isinstance(error, IsADirectoryError):
            remedy = f"Give the YAML file in it, such as {main / 'zoo.yaml'}."
        raise ZooError(f"{main}: the zoo cannot be read: {error.strerror}", remedy) from None
    if not parts:
        raise problems.error()
    return parts


class _Collector:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._seen: set[Path] = set()
        self._bytes = 0

    def read(self, file: Path, inherited: Entries, depth: int) -> Iterator[Included]:
        self._seen.add(file.resolve())
        self._bytes += _size_read(file)
        entries = parse_file(file, self._problems)
        if entries is None:
            return
        if isinstance(entries, list):
            entries = Entries(Place(file, 1), {"models": entries})
        self._check_keys(entries, is_main=depth == 0)
        own = entries.get("defaults")
        if not isinstance(own, Entries | None):
            self._problems.add(own.place, "defaults must be a mapping. Write model keys under it, indented.")
        part = Included(entries, with_defaults(own, inherited) if isinstance(own, Entries) else inherited)
        yield part
        for written in listed(entries.get("include") or []):
            yield from self._include(written, part, depth + 1)

    def _check_keys(self, entries: Entries, is_main: bool) -> None:
        for key in entries:
            if key in Settings.model_fields and not is_main and key != "version":
                self._problems.add(key.place, f"an included file cannot set {key}. Move it to the main file.")
            elif key not in ZooFile.known_keys() and not key.startswith(ANCHORS_PREFIX):
                message = unknown_key(key, ZooFile.known_keys())
                if "Did you mean" not in message:
                    message += f" A key that only holds anchors starts with {ANCHORS_PREFIX}."
                self._problems.add(key.place, message)

    def _include(self, written: Any, parent: Included, depth: int) -> Iterator[Included]:
        place = getattr(written, "place", parent.entries.place_of("include"))
        report = partial(self._problems.add_unless_explained, place)
        if not isinstance(written, Text) or "://" in written or "\0" in written:
            report("include takes local paths. Write it as [vision.yaml, teams/*.yaml].")
            return
        for file in _matches(written):
            try:
                if file.resolve() in self._seen:
                    report(f"{file} is already part of this zoo. Include each file once.")
                elif depth > MAX_INCLUDE_DEPTH:
                    report(f"includes nest over {MAX_INCLUDE_DEPTH} deep. Include it from nearer the top.")
                elif self._bytes + _size_read(file) > MAX_TOTAL_BYTES:
                    report(
                        f"the zoo's files hold over {MAX_TOTAL_BYTES >> 20} MiB. Use defaults, or two zoos."
                    )
                else:
                    yield from self.read(file, parent.defaults, depth)
            except OSError as error:
                report(f"{file} cannot be read: {error.strerror}. Correct the path.")


def _size_read(file: Path) -> int:
    """A file that is too large by itself is told so, and its rest is never read."""
    return min(file.stat().st_size, MAX_FILE_BYTES)


def _matches(written: Text) -> list[Path]:
    """A pattern that matches nothing stands for itself, and so is reported as missing."""
    path = local_path(written, written)
    pattern = "*".join(glob.escape(piece) for piece in path.split("*"))
    found = glob.glob(pattern, recursive=True) if "*" in written else []  # noqa: PTH207 - Path.glob has no absolute patterns
    return [file for file in map(Path, sorted(found)) if file != written.place.file] or [Path(path)]
