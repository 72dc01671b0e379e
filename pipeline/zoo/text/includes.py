"""The files of a zoo: the main one, and those that `include:` reaches from it."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import ZooError
from pipeline.zoo import spellings
from pipeline.zoo.defaults import with_defaults
from pipeline.zoo.explain import unknown_key
from pipeline.zoo.schema import Settings
from pipeline.zoo.text.parsing import MAX_FILE_BYTES, parse_file
from pipeline.zoo.text.tree import Entries, Place, Problems, Text

MAX_INCLUDE_DEPTH = 8
MAX_TOTAL_BYTES = 8 * MAX_FILE_BYTES
ANCHORS_PREFIX = "x-"

_PART_KEYS = ("targets", "defaults", "models", "include")


@dataclass(frozen=True)
class Part:
    """One file. Its `defaults` lie over those of the files that include it."""

    entries: Entries
    defaults: Entries


def read_parts(main: Path, problems: Problems) -> list[Part]:
    """The main file first, then the included ones in the order named."""
    try:
        parts = _Collector(problems).read(main, Entries(Place(main, 1)), depth=0)
    except OSError as error:
        raise ZooError(
            f"{main}: the zoo cannot be read: {error.strerror}",
            "Give the path of a YAML file; `convert-fleet init` writes one.",
        ) from None
    if not parts:
        raise problems.error()
    return parts


class _Collector:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._seen: set[Path] = set()
        self._bytes = 0

    def read(self, file: Path, inherited: Entries, depth: int) -> list[Part]:
        self._seen.add(file.resolve())
        self._bytes += file.stat().st_size
        entries = parse_file(file, self._problems)
        if entries is None:
            return []
        if isinstance(entries, list):
            entries = Entries(Place(file, 1), {"models": entries})
        self._check_keys(entries, is_main=depth == 0)
        part = Part(entries, self._defaults(entries, inherited))
        parts = [part]
        for written in spellings.listed(entries.get("include") or []):
            parts += self._include(written, part, depth + 1)
        return parts

    def _check_keys(self, entries: Entries, is_main: bool) -> None:
        for key in entries:
            if key in Settings.model_fields and not is_main and key != "version":
                self._problems.add(key.place, f"an included file cannot set {key}. Move it to the main file.")
            elif key not in (*Settings.model_fields, *_PART_KEYS) and not key.startswith(ANCHORS_PREFIX):
                message = unknown_key(key, [*Settings.model_fields, *_PART_KEYS])
                if "Did you mean" not in message:
                    message += f" A key that only holds anchors starts with {ANCHORS_PREFIX}."
                self._problems.add(key.place, message)

    def _defaults(self, entries: Entries, inherited: Entries) -> Entries:
        own = entries.get("defaults")
        if isinstance(own, Entries):
            return with_defaults(own, inherited)
        if own is not None:
            self._problems.add(own.place, "defaults must be a mapping. Write model keys under it, indented.")
        return inherited

    def _include(self, written: Any, parent: Part, depth: int) -> list[Part]:
        place = getattr(written, "place", parent.entries.place_of("include"))
        if not isinstance(written, Text) or "://" in written or "\0" in written:
            self._problems.add_root_cause(
                place, "include takes local paths. Write it as [vision.yaml, teams/*.yaml]."
            )
            return []
        parts = []
        for file in _matches(written):
            if refusal := self._refusal(file, depth):
                self._problems.add_unless_explained(place, refusal)
                continue
            try:
                parts += self.read(file, parent.defaults, depth)
            except OSError as error:
                self._problems.add_unless_explained(
                    place, f"{file} cannot be read: {error.strerror}. Correct the path."
                )
        return parts

    def _refusal(self, file: Path, depth: int) -> str | None:
        if file.resolve() in self._seen:
            return f"{file} is already part of this zoo. Include each file once."
        if depth > MAX_INCLUDE_DEPTH:
            return f"includes nest over {MAX_INCLUDE_DEPTH} deep. Include the file from nearer the top."
        if self._bytes > MAX_TOTAL_BYTES:
            return (
                f"the zoo's files hold over {MAX_TOTAL_BYTES >> 20} MiB. Use defaults, * sources or two zoos."
            )
        return None


def _matches(written: Text) -> list[Path]:
    """A pattern that matches nothing stands for itself, and so is reported as missing."""
    path = spellings.local_path(written, written)
    pattern = "*".join(glob.escape(piece) for piece in path.split("*"))
    found = glob.glob(pattern, recursive=True) if "*" in written else []  # noqa: PTH207 - Path.glob has no absolute patterns
    return [file for file in map(Path, sorted(found)) if file != written.place.file] or [Path(path)]
