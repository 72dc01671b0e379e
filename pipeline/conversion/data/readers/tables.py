"""Reading Parquet and Arrow files: a row is a sample, and a column is an input or its raw data."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.conversion.data.readers.features import feature_columns, named_columns, unflattened
from pipeline.conversion.data.readers.pairs import TowerReading
from pipeline.conversion.data.readers.reading import Reading, blamed_on
from pipeline.conversion.data.readers.spread import Part, spread
from pipeline.conversion.data.records import DataFile, Record, SampleError
from pipeline.core.nesting import holds_any
from pipeline.runtime.preprocess.conforming import as_array

# Parquet is decoded from the start of a row group, so of a large set only some groups are sampled.
_BYTES_TO_READ = 2**26
_FEWEST_GROUPS = 32
_BYTES_AT_ONCE = 2**22
_MOST_ROWS_AT_ONCE = 1024

_Row = Mapping[str, pa.Scalar]


class _Group(NamedTuple):
    """A row group of Parquet, or all of an Arrow file."""

    start: int  # the number of its first row in the file
    size: int
    batches: Callable[[list[str]], Iterable[pa.RecordBatch]]


def table_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    total = sum(file.path.stat().st_size for file in files) or 1
    return [_part(file, total, reading) for file in files]


def _part(file: DataFile, total_bytes: int, reading: Reading) -> Part:
    with _opened(file) as (schema, groups):
        labels = reading.labels.columns_among(schema.names)
        inputs = pa.schema([field for field in schema if field.name not in labels], schema.metadata)
        columns, to_value = _plan(inputs, reading)
        labels = labels if reading.labels.are_wanted else []
        if len(labels) == 1:
            reading.labels.class_names = _class_names(schema, labels[0])
        if len(labels) < sum(name in labels for name in schema.names):
            raise SampleError("two of its columns have the labels' name", "Rename one.")
        fewest = _FEWEST_GROUPS * file.path.stat().st_size
        chosen = spread(len(groups), math.ceil(max(len(groups) * _BYTES_TO_READ, fewest) / total_bytes))
        if reading.labels.is_for_score or reading.labels.place.has_file:
            chosen = list(range(len(groups)))  # of a sorted file, some groups are only some classes

    def read(positions: Sequence[int]) -> Iterator[Record]:
        with _opened(file) as (_, groups):
            for number, row in _rows([groups[index] for index in chosen], columns + labels, positions):
                where = f"{file.shown}, row {number}"
                try:
                    value = to_value(row)
                except SampleError as error:
                    raise error.at(where) from None
                if value is not None:
                    reading.labels.note_cells(where, [label_in(row[name]) for name in labels])
                    yield Record(where, value)

    return Part(sum(groups[index].size for index in chosen), read)


def label_in(cell: pa.Scalar) -> Any:
    if isinstance(cell, pa.FixedShapeTensorScalar) and cell.is_valid:
        return cell.to_numpy()
    return _content(cell) if _is_media(cell.type) and cell.is_valid else cell.as_py()


def all_rows(file: DataFile) -> list[dict[str, Any]]:
    with _opened(file) as (schema, groups):
        rows = _rows(groups, schema.names, range(sum(group.size for group in groups)))
        return [{name: label_in(cell) for name, cell in row.items()} for _, row in rows]


def _class_names(schema: pa.Schema, column: str) -> dict[int, str]:
    """As Hugging Face's datasets stores them, for a column of classes or of lists of them."""
    try:
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]
        return dict(enumerate(map(str, feature.get("feature", feature)["names"])))
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _rows(groups: list[_Group], columns: list[str], positions: Sequence[int]) -> Iterator[tuple[int, _Row]]:
    """The rows at these positions among the groups' rows, each with its number in the file."""

    def within(start: int, end: int) -> Sequence[int]:
        return positions[bisect_left(positions, start) : bisect_left(positions, end)]

    end = 0
    for group in groups:
        first = at = end
        end += group.size
        batches = iter(group.batches(columns))
        while within(at, end):
            batch = next(batches)
            for position in within(at, at + batch.num_rows):
                row = {name: batch.column(name)[position - at] for name in columns}
                yield group.start + position - first, row
            at += batch.num_rows


@contextmanager
def _opened(file: DataFile) -> Iterator[tuple[pa.Schema, list[_Group]]]:
    with blamed_on(file, pa.ArrowException, OSError):
        if file.path.suffix.lower() in (".parquet", ".pq"):
            with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as parquet:
                yield parquet.schema_arrow, list(_row_groups(parquet))
        else:
            with pa.memory_map(str(file.path)) as stream:
                size = sum(batch.num_rows for batch in _arrow(stream)[1])
                schema, batches = _arrow(stream)
                yield schema, [_Group(0, size, lambda _: batches)]


def _row_groups(parquet: pq.ParquetFile) -> Iterator[_Group]:
    def batches(index: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        group = parquet.metadata.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        rows = _BYTES_AT_ONCE * group.num_rows // max(group.total_byte_size, 8 * values, 1)
        at_once = min(max(rows, 1), _MOST_ROWS_AT_ONCE)
        yield from parquet.iter_batches(at_once, [index], columns, use_threads=False)

    start = 0
    for index in range(parquet.num_row_groups):
        size = parquet.metadata.row_group(index).num_rows
        yield _Group(start, size, partial(batches, index))
        start += size


def _arrow(stream: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The batches are views of the file, and cost nothing unless it is compressed."""
    is_file = stream.read_at(6, 0) == b"ARROW1"
    stream.seek(0)
    if is_file:
        batches = pa.ipc.open_file(stream)
        return batches.schema, map(batches.get_batch, range(batches.num_record_batches))
    reader = pa.ipc.open_stream(stream)  # As Hugging Face's datasets writes it.
    return reader.schema, iter(reader)


def _plan(schema: pa.Schema, reading: Reading) -> tuple[list[str], Callable[[_Row], Any]]:
    """The columns to read, and how a row of them becomes a record's value."""
    if len(set(schema.names)) < len(schema.names):
        raise SampleError("two of its columns have the same name", "Rename one.")
    specs = reading.layout.signature.inputs
    paths = _paths(schema, reading)
    named = named_columns(list(paths), reading) or schema.names
    if isinstance(reading, TowerReading) and not reading.has_inputs(schema.names):
        return _plan_for_tower(schema, reading)
    texts = [name for name in named if name in schema.names and _is_text(schema.field(name).type)]
    media = [name for name in named if name in schema.names and _is_media(schema.field(name).type)]
    words = reading.word_column(
        [f.name for f in schema if _is_list(f.type) and _is_text(f.type.value_type)], texts
    )
    if reading.raw == "text" and (texts or words) and not reading.has_inputs(schema.names):
        columns = words or reading.text_columns(texts)
        return columns, lambda row: reading.text_value([row[name].as_py() for name in columns])
    if reading.raw and len(media) == 1 and not reading.has_inputs(schema.names):
        return media, lambda row: _content(row[media[0]])
    numeric = [name for name in schema.names if _is_number(schema.field(name).type)]
    if _has_features(schema, named, numeric, reading):
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        own = feature_columns(schema.names, [name for name in numeric if name not in index], reading)
    elif len(specs) == 1 and len(named) > 1 and reading.columns and not isinstance(reading, TowerReading):
        own = {specs[0].name: named}
    else:
        own = {name: [path] for name, path in reading.by_input({path: path for path in paths}).items()}

    def value(row: _Row) -> dict[str, np.ndarray]:
        cells = {spec: [_cell(row, path, paths[path]) for path in own[spec.name]] for spec in specs}
        return {s.name: unflattened(np.hstack(c) if len(c) > 1 else c[0], s) for s, c in cells.items()}

    return list(dict.fromkeys(paths[path] for each in own.values() for path in each)), value


def _paths(schema: pa.Schema, reading: Reading) -> dict[str, str]:
    """The column of each name that can be read: its own, or a dotted one that reaches into it."""
    wanted = [*(spec.name for spec in reading.layout.signature.inputs), *reading.columns]
    paths: dict[str, str] = {}
    for field in schema:
        inside = [name for name in wanted if holds_any(field.name, [name]) and name not in schema.names]
        paths |= dict.fromkeys(
            inside if inside and pa.types.is_nested(field.type) else [field.name], field.name
        )
    return paths


def _has_features(schema: pa.Schema, named: list[str], numeric: list[str], reading: Reading) -> bool:
    """Whether an input is spread over several columns, each with one number."""
    if reading.columns:
        return set(named) <= set(numeric) and len(named) > len(reading.layout.signature.inputs)
    is_flat = not any(pa.types.is_nested(field.type) for field in schema)
    return is_flat and bool(numeric) and not reading.raw and not reading.has_inputs(schema.names)


def _plan_for_tower(schema: pa.Schema, reading: TowerReading) -> tuple[list[str], Callable[[_Row], Any]]:
    """Of an image's list of captions, the first is read."""
    is_own = _is_text if reading.raw == "text" else _is_media
    own = [
        field.name
        for field in schema
        if is_own(field.type.value_type if _is_list(field.type) else field.type)
    ]
    column = reading.own_column(own if reading.raw else [], schema.names)

    def value(row: _Row) -> Any:
        cell = row[column]
        if _is_list(cell.type) and (cell := next(iter(cell.values or ()), None)) is None:
            return None
        return reading.text_value([cell.as_py()]) if reading.raw == "text" else _content(cell)

    return [column], value


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _is_media(kind: pa.DataType) -> bool:
    """Encoded images or audio: bytes, or the {bytes, path} of Hugging Face's datasets."""
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _content(cell: pa.Scalar) -> bytes:
    value = cell.as_py()
    content = value["bytes"] if isinstance(value, dict) else value
    if content is None:
        raise SampleError("it has no bytes", "Embed each file in the table, or give the folder of files.")
    return content


def _cell(row: _Row, name: str, column: str) -> np.ndarray:
    cell = row[column]
    for key in name.removeprefix(column).split(".")[1:]:
        try:
            cell = cell[int(key) if isinstance(cell, pa.ListScalar) and key.isdecimal() else key]
        except (KeyError, IndexError, TypeError):
            raise SampleError(f"its {column} has no {name}", "Name the fields after the inputs.") from None
    if not cell.is_valid:
        raise SampleError(f"{name} is null", "Remove or repair that row.")
    if isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy()
    if isinstance(cell, pa.ListScalar) and pa.types.is_primitive(cell.type.value_type):
        return cell.values.to_numpy(zero_copy_only=False)
    return as_array(cell.as_py())
