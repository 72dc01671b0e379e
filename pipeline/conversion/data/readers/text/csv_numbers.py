"""Reading CSV and TSV files of numeric features."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, pairwise

import numpy as np

from pipeline.conversion.data.readers.features import feature_columns, unflattened
from pipeline.conversion.data.readers.reading import Reading, blamed_on
from pipeline.conversion.data.readers.spread import Part
from pipeline.conversion.data.readers.text.csv_header import Header, cells_of
from pipeline.conversion.data.readers.text.csv_rows import rows_below
from pipeline.conversion.data.readers.text.lines import MAX_LINE_CHARACTERS, Portion, all_lines, text_parts
from pipeline.conversion.data.records import DataFile, Record, SampleError
from pipeline.core.batches import Arrays

_LINES_SEARCHED = 100
_DELIMITERS = "\t;|, "
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "?", "inf", "-inf"})
_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?", re.IGNORECASE)
_FEWEST_IN_A_SCALE = 8


def number_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    return text_parts(partial(_unparsed, reading=reading), files, reading, _parsed)


def _unparsed(file: DataFile, portion: Portion, reading: Reading) -> Iterator[Record]:
    """Each value is a function that gives the sample, since most rows are only counted."""
    start = list(islice(all_lines(file), _LINES_SEARCHED))
    if not "".join(start).strip():
        return
    with blamed_on(file):
        header, body = _table(start)
        names = header.names
        labels = reading.labels.columns_among(names)
        numeric = [name for at, name in enumerate(names) if any(_has_number(row, at) for row in body)]
        rest = [name for name in names if name not in labels]
        columns = feature_columns(rest, [name for name in numeric if name not in labels], reading)
        counts = Counter(names)
        if twice := [name for own in (*columns.values(), labels) for name in own if counts[name] > 1]:
            raise SampleError(f"two of its columns are named '{twice[0]}'", "Rename one.")
    commas = (cell for row in body for cell in row if "," in cell and _NUMBER.fullmatch(cell))
    mark = "." if all(map(_MAY_BE_THOUSANDS.fullmatch, commas)) else ","

    def sample(where: str, cells: list[str]) -> Arrays:
        arrays = _sample(cells, names, columns, mark, reading)
        own = [cells[names.index(name)] for name in labels]
        are_decimals = mark == "," and all(map(_NUMBER.fullmatch, own))
        reading.labels.note_cells(where, [cell.replace(",", ".") for cell in own] if are_decimals else own)
        return arrays

    for where, row in rows_below(file, portion, header):
        if any(cells := [cell.strip() for cell in row]) and cells[: len(names)] != names:
            yield Record(where, partial(sample, where, cells))


def _parsed(rows: Iterable[Record]) -> Iterator[Record]:
    for where, parse in rows:
        try:
            yield Record(where, parse())
        except SampleError as error:
            raise error.at(where) from None


def _table(start: list[str]) -> tuple[Header, list[list[str]]]:
    """The header, or one that numbers the columns, and the first rows below it. Titles are passed over."""

    def split(delimiter: str) -> dict[int, list[str]]:
        rows = ([cell.strip() for cell in cells_of(line.removeprefix("# "), delimiter)] for line in start)
        return {number: row for number, row in enumerate(rows, 1) if any(row)}

    def numbers(row: list[str]) -> int:
        return sum(_has_number(row, at) for at in range(len(row)))

    delimiter = max(_DELIMITERS, key=lambda mark: sum(map(numbers, split(mark).values())))
    rows = split(delimiter)
    if not (counts := Counter(count for row in rows.values() if (count := numbers(row)))):
        raise SampleError(
            "it has no rows of plain numbers", "If it holds text, add `preprocess: {tokenizer: ...}`."
        )
    usual = max(counts, key=lambda count: (counts[count], count))
    typical = [row for row in rows.values() if numbers(row) == usual][-1]
    places = [at for at in range(len(typical)) if _has_number(typical, at)]
    width = max(at for row in rows.values() if numbers(row) for at, cell in enumerate(row, 1) if cell)

    def is_data(row: list[str]) -> bool:
        """Even with a bad cell, which must be reported and not taken for a name."""
        cells = (row[at] for at in places if at < len(row))
        fitting = sum(bool(_NUMBER.fullmatch(cell)) or cell.lower() in _NO_VALUE for cell in cells)
        return numbers(row) > 0 and 2 * fitting > usual

    first = next(number for number, row in rows.items() if is_data(row))
    body = [row for number, row in rows.items() if number >= first]
    if _are_names(body):
        return Header(first, delimiter, _trimmed(body[0], width)), body[1:]
    wide = (number for number, row in rows.items() if min(len(row), 2 * sum(map(bool, row))) >= usual)
    above = [number for number in wide if number < first]
    if not above:
        return Header(first - 1, delimiter, list(map(str, range(width)))), body
    names = max(
        (rows[number] for number in reversed(above)), key=lambda row: sum(map(bool, row))
    )  # not units
    return Header(above[-1], delimiter, _trimmed(names, width)), body


def _trimmed(names: list[str], width: int) -> list[str]:
    """Without the empty cells that spreadsheets add at the end of a row."""
    return names[:width] if not any(names[width:]) else names


def _are_names(body: list[list[str]]) -> bool:
    """Whether the first row is a header of numbers: 0, 1, 2 as pandas writes, or a scale, such as years."""

    def rises(row: list[str]) -> bool:
        values = [float(c.replace(",", ".")) for c in row if _NUMBER.fullmatch(c) and not c.isalpha()]
        return len(values) >= _FEWEST_IN_A_SCALE and all(a < b for a, b in pairwise(values))

    cells = [cell for cell in body[0] if _NUMBER.fullmatch(cell)]
    counts_up = len(cells) > 1 and cells == list(map(str, range(len(cells))))
    return counts_up or (len(body) > 2 and rises(body[0]) and not any(map(rises, body[1:])))


def _has_number(row: list[str], at: int) -> bool:
    return at < len(row) and _NUMBER.fullmatch(row[at]) is not None


def _sample(
    cells: list[str], names: list[str], columns: dict[str, list[str]], mark: str, reading: Reading
) -> Arrays:
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise SampleError(
            f"it has {len(cells)} field(s), and the table has {len(names)}", "Repair or remove that row."
        )
    if _TOTAL.fullmatch(cells[0]):
        raise SampleError("it seems to be the sum of other rows", "Remove it: it would ruin calibration.")
    row, sample = dict(zip(names, cells, strict=False)), {}
    for spec in reading.layout.signature.inputs:
        values = np.array([_number(row[name], name, mark) for name in columns[spec.name]])
        with np.errstate(over="ignore"):  # Decimals have no type of their own to be rounded from.
            rounded = values.astype(spec.dtype) if np.dtype(spec.dtype).kind == "f" else values
        sample[spec.name] = unflattened(rounded, spec)
    return sample


def _number(cell: str, column: str, mark: str) -> int | float:
    """`mark` is the file's decimal mark."""
    if cell.lower() in _NO_VALUE:
        raise SampleError(f"column {column} has no value ('{cell}')", "Fill it in, or remove that row.")
    if not _NUMBER.fullmatch(cell) or ("," if mark == "." else ".") in cell:
        raise SampleError(
            f"column {column} holds '{cell[:40]}', which is not clearly a number",
            "Write numbers with a decimal point, and without units or marks between thousands.",
        )
    if cell.isalpha():
        return cell.lower() == "true"
    return int(cell) if cell.lstrip("+-").isdecimal() else float(cell.replace(",", "."))
