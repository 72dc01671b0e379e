"""Giving each sample its label, where that is not in the sample's own row."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.conversion.data.labels.finding.files import (
    SAMPLE_SUFFIXES,
    TABLE_SUFFIXES,
    content_of,
    labels_by_name,
    labels_in_order,
)
from pipeline.conversion.data.readers.labelling import Labelling, plain
from pipeline.conversion.data.readers.spread import Part
from pipeline.conversion.data.records import DataFile, Record
from pipeline.core.errors import ModelError
from pipeline.runtime.preprocess.raw import MEDIA_SUFFIXES

_IN_THE_TABLE = "Put each label in its sample's own row, as a column or an array."


def from_folders(
    root: Path, level: int, files: list[DataFile], parts: list[Part], labels: Labelling
) -> list[Part]:
    return _by_file(files, parts, labels, lambda file: file.path.relative_to(root).parts[level])


def from_files(
    root: Path,
    label_files: list[DataFile],
    columns: Sequence[str],
    files: list[DataFile],
    parts: list[Part],
    labels: Labelling,
) -> list[Part]:
    """By their names for samples that are files, and by their order for the rows of one file."""
    if not label_files:
        raise ModelError("The folder that `data.labels` names is empty", "Put the labels in it.")
    is_media = any(files[0].path.suffix.lower() in suffixes for suffixes in MEDIA_SUFFIXES.values())
    if is_media or (len(parts) > 1 and all(part.size == 1 for part in parts)):
        return _by_file(files, parts, labels, _ByName(root, label_files, columns, labels))
    if len(parts) > 1 or len(label_files) > 1:
        raise ModelError(
            f"It is not clear in which order {label_files[0].shown} lists the samples of several files",
            _IN_THE_TABLE,
        )
    return [_in_order(files[0], parts[0], label_files[0], labels_in_order(label_files[0], columns), labels)]


def _in_order(data: DataFile, part: Part, file: DataFile, found: Sequence[Any], labels: Labelling) -> Part:
    if len(found) != part.size:
        raise ModelError(
            f"{file.shown} has {len(found):,} labels, and {data.shown} has {part.size:,} samples",
            "Give one label for each sample, in the same order. Blank lines of the data are no samples.",
        )

    def read(positions: Sequence[int]) -> Iterator[Record]:
        records = iter(part.read(positions))
        for position in positions:
            if (record := next(records, None)) is None:
                cause = f"{data.shown} has rows without text, so {file.shown} cannot be matched by order"
                raise ModelError(cause, _IN_THE_TABLE)
            labels.note(record.where, found[position])
            yield record

    return Part(part.size, read)


def _by_file(
    files: list[DataFile], parts: list[Part], labels: Labelling, label_of: Callable[[DataFile], Any]
) -> list[Part]:
    """Images and recordings are all one part. Any other file is a part of its own."""
    by_shown = {file.shown: file for file in files}

    def read(file: DataFile, part: Part, positions: Sequence[int]) -> Iterator[Record]:
        for record in part.read(positions):
            labels.note(record.where, label_of(by_shown.get(record.where, file)))
            yield record

    return [Part(part.size, partial(read, file, part)) for file, part in zip(files, parts, strict=False)]


class _ByName:
    """A name may have more folders than the sample's path or fewer, and another suffix or none."""

    def __init__(self, root: Path, files: list[DataFile], columns: Sequence[str], labels: Labelling) -> None:
        self._root = root
        self._by_stem: dict[str, list[tuple[tuple[str, ...], Any]]] = defaultdict(list)
        self._taken: dict[tuple[str, ...], DataFile] = {}
        self._shown = files[0].shown
        for file in files:
            suffix = file.path.suffix.lower()
            if suffix in TABLE_SUFFIXES or (len(files) == 1 and suffix in (".txt", ".npy")):
                # Each of several tables speaks of the files of its own folder.
                folder = file.path.parent.name if len(files) > 1 else ""
                for name, label in labels_by_name(file, columns, labels):
                    self._add(f"{folder}/{name.strip()}", label)
            elif suffix in (*MEDIA_SUFFIXES["images"], ".npy", ".txt"):
                self._add(file.shown, file)

    def _add(self, name: str, label: Any) -> None:
        parts = _parts(name)
        self._by_stem[parts[-1] if parts else ""].append((parts, label))

    def __call__(self, file: DataFile) -> Any:
        own = _parts(file.path.relative_to(self._root).as_posix())
        named = [each for each in self._by_stem[own[-1]] if getattr(each[1], "shown", "") != file.shown]
        found = [(parts, label) for parts, label in named if _ends_alike(own, parts)]
        found = [each for each in found if each[0] == own] or found
        if len(named) == 1 and isinstance(named[0][1], DataFile):  # as in images/a.jpg and masks/a.png
            found = named
        if not found:
            return None
        parts, label = found[0]
        if len({repr(plain(other)) for _, other in found}) > 1:
            raise ModelError(
                f"{self._shown} has several labels for {file.shown}", "Keep one, or give a list."
            )
        if (other := self._taken.setdefault(parts, file)) != file:
            raise ModelError(
                f"It is not clear whether the label of {parts[-1]} is that of {other.shown} or {file.shown}",
                "Name each file with its folder, or rename one.",
            )
        return content_of(label) if isinstance(label, DataFile) else label


def _parts(name: str) -> tuple[str, ...]:
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").lstrip("/"))
    return (path.with_suffix("") if path.suffix.lower() in (*SAMPLE_SUFFIXES, ".txt") else path).parts


def _ends_alike(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return all(one == other for one, other in zip(reversed(first), reversed(second), strict=False))
