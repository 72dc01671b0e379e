"""Finding a CSV file's header, or saying that it cannot be told from the rows."""

import csv
import re
from typing import NamedTuple

from pipeline.conversion.data.readers.reading import Reading
from pipeline.conversion.data.records import SampleError
from pipeline.runtime.preprocess.conforming import some

LINES_SEARCHED = 20

_LONGEST_LINE = 2**20
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_REMEDY = "Start the file with a header row, and name the text's column as data: {columns: [...]}."


class Header(NamedTuple):
    line: int  # counted from 1
    delimiter: str
    names: list[str]


def find_header(start: list[str], reading: Reading) -> Header:
    """The first row. A later one only if it names the text, and what is above it cannot be a header."""
    start = ["" if line.startswith("sep=") else line for line in start]  # a hint to Excel
    rows = [row for number, line in enumerate(start, 1) if _filled((row := split_row(number, line)).names)]
    if not rows:
        raise SampleError("it has no header row", "Add one that names the text's column.")
    naming = [row for row in rows if reading.names_text(row.names)]
    header = next((row for row in naming if _has_only_titles_above(row, start, reading)), rows[0])
    if not reading.columns:
        _refuse_doubtful(header, [row for row in rows if row.line > header.line], reading)
    return header


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_LINE]], delimiter=delimiter, skipinitialspace=True), [])


def split_row(number: int, line: str) -> Header:
    return max(
        (Header(number, mark, cells_of(line, mark)) for mark in _DELIMITERS), key=lambda r: len(r.names)
    )


def _filled(row: list[str]) -> int:
    """The number of cells up to the last that is not blank: spreadsheets pad a title with empty ones."""
    return max((position for position, cell in enumerate(row, 1) if cell.strip()), default=0)


def _has_only_titles_above(row: Header, start: list[str], reading: Reading) -> bool:
    """A title is one cell. Notes of several are narrower than the table, and end in a blank line."""
    above = [_filled(cells_of(line, row.delimiter)) for line in start[: row.line - 1]]
    widest = max(above, default=0)
    if widest >= _filled(row.names):
        return widest == 1 and bool(reading.columns)
    return widest <= 1 or above[-1] == 0


def _refuse_doubtful(header: Header, below: list[Header], reading: Reading) -> None:
    below = [row for row in below if row.names != header.names]
    if reading.names_text(header.names):
        texts = {header.names.index(name): name for name in reading.text_columns(header.names)}
        recurs = any(row.names[at : at + 1] == [name] for row in below for at, name in texts.items())
        if recurs or any(map(_NUMBER.fullmatch, header.names)):
            cause = f"it is not clear whether line {header.line} is a header or a row: {some(header.names)}"
            raise SampleError(cause, _REMEDY)
    elif _filled(header.names) == 1:
        is_table = len(below) > 1 and all(len(row.names) == len(below[0].names) > 1 for row in below)
        rivals = [row for row in below if is_table or reading.names_text(row.names)]
        if rivals:
            first, second = (f"line {row.line} ({some(row.names)})" for row in (header, rivals[0]))
            raise SampleError(f"it is not clear whether the header is {first} or {second}", _REMEDY)
        if below and all(_NUMBER.fullmatch(row.names[0]) and len(row.names) == 1 for row in below):
            raise SampleError(f"its only column, {some(header.names)}, holds numbers and not text", _REMEDY)
