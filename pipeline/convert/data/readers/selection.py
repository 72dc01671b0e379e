"""Choosing which files of a data entry hold the samples, and the reader for each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pipeline.convert.data.readers import arrays, csv_rows, tables, texts
from pipeline.convert.data.readers.reading import RawKind, Reading
from pipeline.convert.data.readers.spread import Part, records_across
from pipeline.convert.data.records import DataFile, FileSource, Record
from pipeline.core.errors import ModelError

Reader = Callable[[list[DataFile], Reading], list[Part]]

_MEDIA: dict[RawKind, tuple[str, ...]] = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm"),
    "audio": (".wav", ".flac", ".ogg", ".mp3"),
}
_PAPERWORK = frozenset(
    {"readme", "license", "licence", "notice", "config", "meta", "metadata", "labels"}
    | {"dataset_info", "dataset_dict", "state"}  # as Hugging Face's datasets writes them
)


def file_records(source: FileSource, reading: Reading) -> Iterator[Record]:
    """The files of the first kind that is there are read, and the rest are strays."""
    files = source.files()
    candidates = [file for file in files if not _is_paperwork(file.path, reading)] or files
    for suffixes, reader in _kinds(reading.raw):
        if chosen := [file for file in candidates if file.path.suffix.lower() in suffixes]:
            if strays := len(files) - len(chosen):
                reading.warnings[f"{strays} file(s) among the data were skipped, as not of its kind."] = None
            return records_across(reader(chosen, replace(reading, file_count=len(chosen))), reading.limit)
    raise _nothing_to_read(source, files, reading.raw)


def _is_paperwork(path: Path, reading: Reading) -> bool:
    is_input = any(spec.name == path.stem for spec in reading.layout.signature.inputs)
    is_media = any(path.suffix.lower() in suffixes for suffixes in _MEDIA.values())
    return path.stem.lower() in _PAPERWORK and not is_input and not is_media


def _kinds(raw: RawKind | None) -> list[tuple[tuple[str, ...], Reader]]:
    kinds: list[tuple[tuple[str, ...], Reader]] = [
        ((".parquet", ".pq", ".arrow", ".feather", ".ipc"), tables.table_parts),
        ((".npz", ".safetensors"), arrays.named_parts),
        ((".npy",), arrays.npy_parts),
        ((".jsonl", ".ndjson", ".json"), texts.json_parts),
    ]
    if raw == "text":
        return [*kinds, ((".csv", ".tsv"), csv_rows.csv_parts), ((".txt", ".text"), texts.line_parts)]
    return [(_MEDIA[raw], _media), *kinds] if raw else kinds


def _media(files: list[DataFile], reading: Reading) -> list[Part]:
    return [Part(len(files), lambda positions: (Record(files[n].shown, files[n].path) for n in positions))]


def _nothing_to_read(source: FileSource, files: list[DataFile], raw: RawKind | None) -> ModelError:
    found = sorted({Path(file.shown).suffix.lower() or "files with no extension" for file in files})
    readable = ", ".join(suffix for suffixes, _ in _kinds(raw) for suffix in suffixes)
    remedy = f"Its data can be {readable}."
    if raw is None:
        remedy += " For images, text or audio, add preprocess: with image_size, tokenizer or sample_rate."
    return ModelError(
        f"{source} has nothing that this model can read: it holds {', '.join(found[:10]) or 'no files'}",
        remedy,
    )
