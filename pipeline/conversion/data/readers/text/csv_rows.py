"""Reading the texts of CSV and TSV files."""

import csv
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, tee

from pipeline.conversion.data.readers.reading import Reading, blamed_on
from pipeline.conversion.data.readers.spread import Part
from pipeline.conversion.data.readers.text.csv_header import LINES_SEARCHED, Header, find_header
from pipeline.conversion.data.readers.text.lines import (
    MAX_LINE_CHARACTERS,
    Portion,
    all_lines,
    has_blocks,
    lines_of_blocks,
    text_parts,
)
from pipeline.conversion.data.records import DataFile, Record, SampleError
from pipeline.core.errors import ModelError

_QUOTING = (
    "Give every row as many fields as the header. Put double quotes around a field that holds the delimiter, "
    "a quote or a line break, and double the quotes inside it."
)
_AMBIGUOUS_TSV = (
    "If these lines are separate rows, give every line of the file as many tabs as the header. "
    "If they are one text, save the file with commas between its fields, or as JSON Lines."
)


class _Dialect(csv.excel):
    skipinitialspace = strict = True


def csv_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    return text_parts(partial(_texts, reading=reading), files, reading)


def _texts(file: DataFile, portion: Portion, reading: Reading) -> Iterator[Record]:
    with blamed_on(file):
        start = list(islice(all_lines(file), LINES_SEARCHED))
        if not "".join(start).strip():
            return
        header = find_header(start, reading)
        names, labels = header.names, reading.labels.columns_among(header.names)
        columns = reading.text_columns([name for name in names if name not in labels])
        if twice := [column for column in columns + labels if names.count(column) > 1]:
            raise SampleError(f"two of its columns are named {twice[0]}", "Rename one.")
    positions = [names.index(column) for column in columns]
    for where, row in rows_below(file, portion, header):
        if not "".join(row).strip() or row == names:
            continue
        if len(row) <= max(positions) or "".join(row[len(names) :]).strip():
            raise ModelError(
                f"{where}: it has {len(row)} field(s), and the header has {len(names)}", _QUOTING
            )
        if (value := reading.text_value([row[position] for position in positions])) is not None:
            cells = dict(zip(names, row, strict=False))
            reading.labels.note_cells(where, [cells.get(name) for name in labels])
            yield Record(where, value)


def rows_below(file: DataFile, portion: Portion, header: Header) -> Iterable[Record]:
    """Where a field spans lines, only reading from the start can tell where the rows begin."""
    blocks = partial(lines_of_blocks, file, portion, header.line)
    if has_blocks(file, portion) and all(_is_whole_row(line, header) for _, line in blocks()):
        return (Record(where, _fields(line, header)) for where, line in blocks())
    numbered = portion.thinned(file, _all_rows(file, header))
    return (Record(f"{file.shown}, line {number}", row) for number, row in numbered)


def _is_whole_row(line: str, header: Header) -> bool:
    return not line.strip() or (len(_fields(line, header)) == len(header.names) and line.count('"') % 2 == 0)


def _all_rows(file: DataFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Many TSV files do not escape their quotes, so a quote may open a field or be part of a text."""

    def has_all_tabs(line: str) -> bool:
        return header.delimiter == "\t" and line.count("\t") == len(header.names) - 1

    lines: Iterator[str] = islice(all_lines(file), header.line, None)
    is_even = all(has_all_tabs(line) for line in islice(all_lines(file), header.line, None) if line.strip())
    number = header.line + 1
    while line := next(lines, ""):
        row, joined = _fields(line, header), []
        if not row and line.strip() and not is_even:
            lines, rest, below = tee(lines, 3)
            reader = csv.reader(chain([line], rest), _Dialect, delimiter=header.delimiter)
            try:
                row, joined = next(reader), list(islice(lines, reader.line_num - 1))
            except csv.Error as error:
                if not (has_all_tabs(line) and has_all_tabs(next(filter(str.strip, below), line))):
                    cause = f"{file.shown}, line {number}: this is not CSV ({error})"
                    raise ModelError(cause, _QUOTING) from None
            del reader, rest, below  # or else they would keep every later line in memory
            if has_all_tabs(line) and any(map(has_all_tabs, joined)):
                raise ModelError(
                    f"{file.shown}, lines {number} to {number + len(joined)}: it is not clear whether these "
                    "are separate rows with quotes in their texts, or one quoted text with line breaks",
                    _AMBIGUOUS_TSV,
                )
        yield number, row or line.split("\t")
        number += 1 + len(joined)


def _fields(line: str, header: Header) -> list[str]:
    """None of them, if the line is not a row by itself."""
    try:
        return next(csv.reader([line], _Dialect, delimiter=header.delimiter))
    except csv.Error:
        return []
