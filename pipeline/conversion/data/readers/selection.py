"""Choosing which files of a data entry hold the samples, and the reader for each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pipeline.conversion.data.readers import arrays, tables
from pipeline.conversion.data.readers.pairs import TowerReading
from pipeline.conversion.data.readers.reading import Reading
from pipeline.conversion.data.readers.spread import Part, records_across
from pipeline.conversion.data.readers.text import csv_numbers, csv_rows, json_lines, lines
from pipeline.conversion.data.records import NO_LABELS, DataFile, FileSource, Record
from pipeline.core.errors import ModelError
from pipeline.core.wording import plural
from pipeline.runtime.preprocess.raw import MEDIA_SUFFIXES, RawKind

Reader = Callable[[list[DataFile], Reading], list[Part]]

_PAPERWORK = frozenset(
    {"readme", "license", "licence", "notice", "config", "meta", "metadata", "labels"}
    | {"dataset_info", "dataset_dict", "state"}  # as Hugging Face's datasets writes them
)


class Selection(NamedTuple):
    """The files of the first kind that is there. The rest are strays."""

    files: list[DataFile]
    suffixes: tuple[str, ...]
    reader: Reader
    strays: int

    @property
    def is_media(self) -> bool:
        return self.reader is _media

    def parts(self, reading: Reading) -> list[Part]:
        return self.reader(self.files, replace(reading, file_count=len(self.files)))


def file_records(source: FileSource, reading: Reading) -> Iterator[Record]:
    files = source.files()
    selection = select(source, files, reading)
    strays = selection.strays if source.strays is None else source.strays
    if strays and not isinstance(reading, TowerReading):
        reading.warnings[f"The data has {plural(strays, 'file')} of another kind, which went unread."] = None
    labels = reading.labels
    labels.held = 0  # a reader that looks at only some of the rows sets it to None
    parts = selection.parts(reading)
    if labels.held is not None:
        labels.held = sum(part.size for part in parts)
    if labels.attach:
        parts = labels.attach(selection.files, parts, labels)
    return records_across(parts, reading.limit, labels.lacks_label)


def select(source: FileSource, files: list[DataFile], reading: Reading) -> Selection:
    """By their names alone."""
    if (place := reading.labels.place) != NO_LABELS:
        files = [file for file in files if not place.holds(file.path.relative_to(source.folder))] or files
    candidates = [file for file in files if not _is_paperwork(file.path, reading)] or files
    if isinstance(reading, TowerReading):
        candidates = _of_tower(files, reading)
    for suffixes, reader in _kinds(reading.raw):
        if chosen := [file for file in candidates if file.path.suffix.lower() in suffixes]:
            return Selection(chosen, suffixes, reader, len(files) - len(chosen))
    raise _nothing_to_read(source, files, reading)


def _of_tower(files: list[DataFile], reading: Reading) -> list[DataFile]:
    """Beside images, `metadata.jsonl` or `labels.txt` has their texts, unless another file does."""
    is_text = reading.layout.signature.inputs[0].name != "pixel_values"
    own = [
        file for file in files if file.path.stem.startswith("pixel_") != is_text or file.path.suffix != ".npy"
    ]
    readable = [suffix for suffixes, _ in _kinds(reading.raw) for suffix in suffixes]
    own = [file for file in own if file.path.suffix.lower() in readable]
    plain = [file for file in own if not _is_paperwork(file.path, reading)]
    return plain or [file for file in own if file.path.stem.lower() in ("metadata", "labels")]


def _is_paperwork(path: Path, reading: Reading) -> bool:
    is_input = any(spec.name == path.stem for spec in reading.layout.signature.inputs)
    is_media = any(path.suffix.lower() in suffixes for suffixes in MEDIA_SUFFIXES.values())
    return path.stem.lower() in _PAPERWORK and not is_input and not is_media


def _kinds(raw: RawKind | None) -> list[tuple[tuple[str, ...], Reader]]:
    kinds: list[tuple[tuple[str, ...], Reader]] = [
        ((".parquet", ".pq", ".arrow", ".feather", ".ipc"), tables.table_parts),
        ((".npz", ".safetensors"), arrays.named_parts),
        ((".npy",), arrays.npy_parts),
        ((".jsonl", ".ndjson", ".json"), json_lines.json_parts),
    ]
    if raw == "text":
        line_parts = partial(lines.text_parts, lines.filled_lines)
        return [*kinds, ((".csv", ".tsv"), csv_rows.csv_parts), ((".txt", ".text"), line_parts)]
    if raw:
        return [(MEDIA_SUFFIXES[raw], _media), *kinds]
    return [*kinds, ((".csv", ".tsv"), csv_numbers.number_parts)]


def _media(files: list[DataFile], reading: Reading) -> list[Part]:
    return [Part(len(files), lambda positions: (Record(files[n].shown, files[n].path) for n in positions))]


def _nothing_to_read(source: FileSource, files: list[DataFile], reading: Reading) -> ModelError:
    found = sorted({Path(file.shown).suffix.lower() or "files with no extension" for file in files})
    if isinstance(reading, TowerReading):
        return reading.nothing_of_its_own(found).at(str(source))
    readable = ", ".join(suffix for suffixes, _ in _kinds(reading.raw) for suffix in suffixes)
    remedy = f"Its data can be {readable}."
    if reading.raw is None:
        remedy += " For images, text or audio, add preprocess: with image_size, tokenizer or sample_rate."
    return ModelError(
        f"{source} has nothing that this model can read: it holds {', '.join(found[:10]) or 'no files'}",
        remedy,
    )
