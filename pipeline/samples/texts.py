"""Reading text, CSV and JSON Lines files."""

import csv
import json
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

from pipeline.errors import ModelError
from pipeline.samples.reading import Reading, blamed_on, too_large, unreadable
from pipeline.samples.records import DataFile, Record, SampleError

MAX_LINE_CHARACTERS = 16 * 2**20

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 10


def read_lines(file: DataFile, reading: Reading) -> Iterator[Record]:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            yield Record(f"{file.shown}, line {number}", line.strip())


def read_json_lines(file: DataFile, reading: Reading) -> Iterator[Record]:
    return reading.picked(_json_values(file))


def _json_values(file: DataFile) -> Iterator[Record]:
    first = next((line.strip() for line in _lines(file) if line.strip()), "")
    is_array = first.startswith("[") and (file.path.suffix.lower() == ".json" or not first.endswith("]"))
    if is_array and file.path.stat().st_size <= MAX_LINE_CHARACTERS:
        for number, value in enumerate(_parsed("".join(_lines(file)), file.shown)):
            yield Record(f"{file.shown}, sample {number}", value)
        return
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            where = f"{file.shown}, line {number}"
            yield Record(where, _parsed(line, where))


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it nests too deeply or has too long a number")
        raise ModelError(
            f"{where}: this is not JSON ({reason})", "Put one whole value on each line."
        ) from None


def read_csv(file: DataFile, reading: Reading) -> Iterator[Record]:
    lines = _lines(file)
    with blamed_on(file):
        start = list(islice(lines, _LINES_BEFORE_HEADER))
        if not "".join(start).strip():
            return
        above, delimiter, header, columns = _header(start, reading)
    positions = [header.index(column) for column in columns]
    body: Iterator[str] = chain(start[above + 1 :], lines)
    if delimiter == "\t":
        body = _with_bare_quotes_escaped(body, len(header) - 1)
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{file.shown}, line {above + 2 + rows.line_num}"
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise ModelError(f"{where}: this is not CSV ({error})", _QUOTING) from None
        if not "".join(row).strip() or row == header:
            continue
        if len(row) <= max(positions) or "".join(row[len(header) :]).strip():
            raise ModelError(
                f"{where}: it has {len(row)} field(s), and the header has {len(header)}", _QUOTING
            )
        if (value := reading.text_value([row[position] for position in positions])) is not None:
            yield Record(where, value)


_QUOTING = "Put double quotes around a field that holds the delimiter, and double the quotes inside it."


def _with_bare_quotes_escaped(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Many TSV files quote nothing. Between two whole rows, a quote that closes no field is just text."""
    follows_whole_row = True
    for line, following in pairwise(chain(lines, ["\t" * tabs])):
        is_whole = line.count("\t") == tabs
        if '"' in line and is_whole and follows_whole_row and following.count("\t") == tabs:
            try:
                next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))
            except csv.Error:
                line = '"' + line.rstrip("\n").replace('"', '""').replace("\t", '"\t"') + '"\n'
        follows_whole_row = is_whole
        yield line


def _header(start: list[str], reading: Reading) -> tuple[int, str, list[str], list[str]]:
    """The header's line index, delimiter, names and text columns. A title may come before it."""
    candidates = []
    for index, line in enumerate(start):
        splits = {
            mark: next(csv.reader([line[:65536]], delimiter=mark, skipinitialspace=True), [])
            for mark in _DELIMITERS
        }
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        if "".join(splits[delimiter]).strip():
            candidates.append((index, delimiter, splits[delimiter]))
    if not candidates:
        raise SampleError("it has no header row", "Add one that names the text's column.")
    index, delimiter, names = next(
        (found for found in candidates if reading.names_text(found[2])), candidates[0]
    )
    columns = reading.text_columns(names)
    if any(names.count(column) > 1 for column in columns):
        raise SampleError(f"two of its columns are named {columns[0]}", "Rename one.")
    return index, delimiter, names, columns


def _lines(file: DataFile) -> Iterator[str]:
    """Lines keep their ends, each turned into a plain newline."""
    with file.path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise unreadable(start, ValueError()).at(file.shown)
    try:
        with file.path.open(encoding=json.detect_encoding(start)) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise too_large("the line", MAX_LINE_CHARACTERS).at(f"{file.shown}, line {number}")
                yield line
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ModelError(
            f"{file.shown}: this is not UTF-8 or UTF-16 text, near {near!r}", "Save it as UTF-8."
        ) from None
