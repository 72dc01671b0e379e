"""Reading a file of labels: a list in the samples' order, or a label for each file that it names."""

import csv
import re
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.conversion.data.readers import tables
from pipeline.conversion.data.readers.labelling import Labelling, is_missing
from pipeline.conversion.data.readers.reading import among, blamed_on
from pipeline.conversion.data.readers.text.csv_header import LINES_SEARCHED, Header, split_row
from pipeline.conversion.data.readers.text.csv_rows import rows_below
from pipeline.conversion.data.readers.text.json_lines import parsed
from pipeline.conversion.data.readers.text.lines import MAX_LINE_CHARACTERS, WHOLE, all_lines
from pipeline.conversion.data.records import DataFile, LabelPlace, SampleError, folded
from pipeline.runtime.preprocess.conforming import some
from pipeline.runtime.preprocess.raw import MEDIA_SUFFIXES
from pipeline.zoo.text.tree import suggestion

SAMPLE_SUFFIXES = (*MEDIA_SUFFIXES["images"], *MEDIA_SUFFIXES["audio"], ".npy", ".npz")
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".arrow", ".feather")
_USUAL = [(name,) for name in ("label", "labels", "class", "target", "y", "transcript", "text", "sentence")]
_NAMES_A_ROW = re.compile(r"|unnamed: \d+|index|idx|row|(.*[_ ])?id", re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"(.*[_ ])?(file_?name|file|path|image|img|audio|name|id)", re.IGNORECASE)
_MOST_JSON_BYTES = 2**30


def labels_in_order(file: DataFile, columns: Sequence[str]) -> Sequence[Any]:
    with blamed_on(file, ValueError, EOFError, RecursionError):
        if file.path.suffix.lower() == ".npy":
            return np.atleast_1d(np.load(file.path, mmap_mode="r"))  # type: ignore[return-value]
        rows = _rows(file, columns)
        if isinstance(rows, Mapping):
            raise SampleError("it is not a list of labels", "Give one for each sample, in their order.")
        if not rows or not isinstance(rows[0], Mapping):
            return rows
        ids = [name for name in rows[0] if _NAMES_A_ROW.fullmatch(name.strip()) and name not in columns]
        for name in ids:
            cells = (str(row.get(name)).strip().removesuffix(".0") for row in rows)
            numbers = [int(cell) for cell in cells if cell.isdecimal()]
            if len(numbers) < len(rows) or any(first >= second for first, second in pairwise(numbers)):
                raise SampleError(
                    f"its {name or 'index'} does not count up, so its rows may not be in the samples' order",
                    "Put the labels in the data's own table, or remove that column if the order is right.",
                )
        return _cells(rows, columns, ids)


def labels_by_name(file: DataFile, columns: Sequence[str], labels: Labelling) -> list[tuple[str, Any]]:
    with blamed_on(file, ValueError, EOFError, RecursionError):
        rows = [] if file.path.suffix.lower() == ".npy" else _rows(file, columns)
        if isinstance(rows, Mapping):
            is_coco = rows.keys() >= {"images", "annotations"}
            return _coco(rows, labels) if is_coco else list(rows.items())
        if file.path.suffix.lower() == ".txt":  # a name, and the rest of the line
            rows = [dict(zip(("file", "label"), row.split(maxsplit=1), strict=False)) for row in rows]
        rows = [row for row in rows if isinstance(row, Mapping) and not all(map(is_missing, row.values()))]
        names = [name for name in (rows[0] if rows else ()) if not among([[name]], columns)]
        keys = [name for name in names if _is_file_name(rows[0][name])]
        keys = keys or [name for name in names if _NAMES_A_FILE.fullmatch(name.strip())]
        if not keys or len(rows[0]) < 2:
            raise SampleError(
                "it does not say which file each label belongs to",
                "Give a table with a file_name column, or lines that start with the file's name.",
            )
        ids = [name for name in names if _NAMES_A_ROW.fullmatch(name.strip())]
        cells = _cells(rows, columns, [*keys, *ids])
        return [(str(row.get(keys[0])), cell) for row, cell in zip(rows, cells, strict=True)]


def _is_file_name(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower().endswith(SAMPLE_SUFFIXES)


def _cells(rows: Sequence[Any], columns: Sequence[str], not_labels: Sequence[str]) -> list[Any]:
    names = list(dict.fromkeys(name for row in rows if isinstance(row, Mapping) for name in row))
    rest = [name for name in names if name not in not_labels]
    if columns:
        if not (chosen := Labelling(LabelPlace(tuple(columns))).columns_among(names)):
            raise no_such_column(columns, names)
    elif not (chosen := rest if len(rest) == 1 else among(_USUAL, rest)):
        raise SampleError(
            f"it is not clear which column holds the labels: it has {some(names)}",
            "Name it, as in `data: {labels: {file: labels.csv, column: breed}}`.",
        )
    cells = ([row.get(name) if isinstance(row, Mapping) else None for name in chosen] for row in rows)
    return [None if any(map(is_missing, own)) else own[0] if len(own) == 1 else own for own in cells]


def no_such_column(columns: Sequence[str], names: Sequence[str]) -> SampleError:
    wanted = next(name for name in columns if not among([[name]], names))
    return SampleError(
        f"it has no labels under '{wanted}', only {some(names)}", suggestion(wanted, names[:20])
    )


def _rows(file: DataFile, columns: Sequence[str]) -> list[Any] | Mapping[str, Any]:
    suffix = file.path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _csv_rows(file, columns)
    if suffix not in (".json", ".jsonl", ".ndjson", ".txt"):
        if suffix not in TABLE_SUFFIXES:
            raise SampleError("it is no file of labels", f"Give .npy, .txt, {', '.join(TABLE_SUFFIXES)}.")
        return tables.all_rows(file)
    if suffix == ".json":
        if file.path.stat().st_size > _MOST_JSON_BYTES:
            raise SampleError("it is larger than 1 GiB", "Keep only the labels of the data that is scored.")
        document = parsed(file.path.read_bytes(), file.shown, "Save it again.")
        return document if isinstance(document, list | dict) else [document]
    lines = "".join(all_lines(file)).rstrip().split("\n")
    if suffix == ".txt":
        return [line.strip() for line in lines]
    numbered = enumerate(lines, 1)
    return [parsed(line, f"{file.shown}, line {number}") for number, line in numbered if line.strip()]


def _csv_rows(file: DataFile, columns: Sequence[str]) -> list[Any]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    start = enumerate(islice(all_lines(file), LINES_SEARCHED), 1)
    lines = [
        split_row(number, line) for number, line in start if line.strip(' \t\n,;|"') and line[:4] != "sep="
    ]
    if not lines:
        return []
    choices = [columns] if columns else _USUAL
    header = next((line for line in lines if among(choices, line.names)), None)
    if header is None:  # titles are narrower than the table
        header = max(lines, key=lambda line: sum(bool(name.strip()) for name in line.names))
        if _is_a_row(header, lines):
            header = Header(header.line - 1, header.delimiter, list(map(str, range(len(header.names)))))
    width = max(at for at, name in enumerate(header.names, 1) if name.strip() or at == 1)
    names, rows = header.names[:width], []
    for where, row in rows_below(file, WHOLE, header):
        if "".join(row[width:]).strip():
            remedy = "Put double quotes around a field that holds the delimiter."
            raise SampleError(f"it has more fields than the header's {width}", remedy).at(where)
        if width == 1 or "".join(row).strip():  # alone, a blank is a label that is missing
            rows.append(dict(zip(names, row or [""], strict=False)))
    while rows and all(map(is_missing, rows[-1].values())):
        rows.pop()
    return rows


def _is_a_row(first: Header, lines: list[Header]) -> bool:
    """A header names no file, has no numbers, and is no label that others have too."""
    below = {folded(cell) for line in lines if line.line > first.line for cell in line.names}
    cells = [folded(cell) for cell in first.names if cell.strip()]
    return any(_is_file_name(cell) or cell in below or re.fullmatch(r"[-+\d.,e]+", cell) for cell in cells)


def _coco(document: Mapping[str, Any], labels: Labelling) -> list[tuple[str, Any]]:
    """Without the regions that hold a crowd."""
    try:
        labels.class_names = {each["id"]: each["name"] for each in document.get("categories", ())}
        objects: dict[Any, dict[str, list]] = {
            image["id"]: {"bbox": [], "category_id": []} for image in document["images"]
        }
        for annotation in document["annotations"]:
            if not annotation.get("iscrowd"):
                for key, values in objects[annotation["image_id"]].items():
                    values.append(annotation[key])
        return [(image["file_name"], objects[image["id"]]) for image in document["images"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise SampleError(f"it lacks {error}, which COCO's format has", "Export the boxes again.") from None


def content_of(file: DataFile) -> Path | str | np.ndarray:
    """Of a file that holds one sample's label. An image is decoded only if its sample is taken."""
    with blamed_on(file, ValueError, EOFError):
        if file.path.suffix.lower() == ".npy":
            return np.load(file.path)
    return "".join(all_lines(file)).strip() if file.path.suffix.lower() == ".txt" else file.path
