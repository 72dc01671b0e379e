"""Reading the texts of CSV and TSV files."""

import csv
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from pipeline.convert.data.readers.csv_header import LINES_SEARCHED, Header, find_header
from pipeline.convert.data.readers.lines import (
    MAX_LINE_CHARACTERS,
    Portion,
    all_lines,
    has_blocks,
    lines_of_blocks,
    text_parts,
)
from pipeline.convert.data.readers.reading import Reading, blamed_on
from pipeline.convert.data.readers.spread import Part
from pipeline.convert.data.records import DataFile, Record, SampleError
from pipeline.core.errors import ModelError

_QUOTING = "Put double quotes around a field that holds the delimiter, and double the quotes inside it."


def csv_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    return text_parts(partial(_texts, reading=reading), iter, files, reading)


def _texts(file: DataFile, portion: Portion, reading: Reading) -> Iterator[Record]:
    with blamed_on(file):
        start = list(islice(all_lines(file), LINES_SEARCHED))
        if not "".join(start).strip():
            return
        header = find_header(start, reading)
        names, columns = header.names, reading.text_columns(header.names)
        if any(names.count(column) > 1 for column in columns):
            raise SampleError(f"two of its columns are named {columns[0]}", "Rename one.")
    positions = [names.index(column) for column in columns]
    for where, row in _rows(file, portion, header):
        if not "".join(row).strip() or row == names:
            continue
        if len(row) <= max(positions) or "".join(row[len(names) :]).strip():
            raise ModelError(
                f"{where}: it has {len(row)} field(s), and the header has {len(names)}", _QUOTING
            )
        if (value := reading.text_value([row[position] for position in positions])) is not None:
            yield Record(where, value)


def _rows(file: DataFile, portion: Portion, header: Header) -> Iterable[Record]:
    """Where a field spans lines, only reading from the start can tell where the rows begin."""
    lines = partial(lines_of_blocks, file, portion, header.line)
    if has_blocks(file, portion) and all(_is_whole_row(line, header) for _, line in lines()):
        return (Record(where, next(_reader([line], header.delimiter))) for where, line in lines())
    numbered = portion.thinned(file, _all_rows(file, header))
    return (Record(f"{file.shown}, line {number}", row) for number, row in numbered)


def _is_whole_row(line: str, header: Header) -> bool:
    try:
        row = next(_reader([line], header.delimiter))
    except csv.Error:
        return False
    return not line.strip() or (len(row) == len(header.names) and line.count('"') % 2 == 0)


def _all_rows(file: DataFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    body: Iterator[str] = islice(all_lines(file), header.line, None)
    if header.delimiter == "\t":
        body = _with_bare_quotes_escaped(body, len(header.names) - 1)
    rows, number = _reader(body, header.delimiter), header.line + 1
    try:
        for row in rows:
            yield number, row
            number = header.line + 1 + rows.line_num
    except csv.Error as error:
        raise ModelError(f"{file.shown}, line {number}: this is not CSV ({error})", _QUOTING) from None


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _with_bare_quotes_escaped(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Many TSV files quote nothing. Between two whole rows, a quote that closes no field is just text."""
    follows_whole_row = True
    for line, following in pairwise(chain(lines, ["\t" * tabs])):
        is_whole = line.count("\t") == tabs
        if '"' in line and is_whole and follows_whole_row and following.count("\t") == tabs:
            try:
                next(_reader([line], "\t"))
            except csv.Error:
                line = '"' + line.rstrip("\n").replace('"', '""').replace("\t", '"\t"') + '"\n'
        follows_whole_row = is_whole
        yield line
