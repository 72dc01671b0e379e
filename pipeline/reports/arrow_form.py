"""The Arrow form of a report's rows. A column has its field's type, so all runs read as one dataset."""

import math
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pyarrow as pa

from pipeline.reports.rows import LayerRow, StageRow, VariantRow

# Raised when a column changes its meaning or type. A new column needs no new version.
FORMAT_VERSION = 1
VERSION_KEY = b"format_version"

TableName = Literal["variants", "stages", "layers"]
_ROW_TYPES: dict[TableName, type] = {"variants": VariantRow, "stages": StageRow, "layers": LayerRow}

_ARROW_TYPES = {
    str: pa.string(),
    float: pa.float64(),
    int: pa.int64(),
    bool: pa.bool_(),
    list[str]: pa.list_(pa.string()),
    dict[str, str]: pa.map_(pa.string(), pa.string()),
    dict[str, float]: pa.map_(pa.string(), pa.float64()),
}


def _arrow_type(annotation: Any) -> pa.DataType:
    if get_origin(annotation) in (Union, UnionType):  # `X | None`: every column is nullable
        return _arrow_type(get_args(annotation)[0])
    return _ARROW_TYPES[str if get_origin(annotation) is Literal else annotation]


def _schema(row_type: type) -> pa.Schema:
    columns = {field.name: _arrow_type(field.type) for field in fields(row_type)}
    return pa.schema({"run_id": pa.string(), **columns}, metadata={VERSION_KEY: str(FORMAT_VERSION)})


SCHEMAS = {name: _schema(row_type) for name, row_type in _ROW_TYPES.items()}


def to_table(name: TableName, run_id: str, rows: Sequence[VariantRow | StageRow | LayerRow]) -> pa.Table:
    schema = SCHEMAS[name]
    columns = [_column(list(map(attrgetter(column.name), rows)), column.type) for column in list(schema)[1:]]
    return pa.Table.from_arrays([pa.repeat(run_id, len(rows)), *columns], schema=schema)


def to_rows(name: TableName, table: pa.Table) -> list[Any]:
    """Columns that a later version added are left out."""
    return [_ROW_TYPES[name](**record) for record in to_records(table.select(SCHEMAS[name].names[1:]))]


def to_records(table: pa.Table) -> list[dict[str, Any]]:
    maps = [column.name for column in table.schema if pa.types.is_map(column.type)]
    return [record | {name: dict(record[name] or ()) for name in maps} for record in table.to_pylist()]


def finite(value: Any) -> Any:
    """JSON has no infinity or NaN: they become null."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _column(values: list[Any], arrow_type: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, arrow_type)
    except UnicodeEncodeError:
        return pa.array([_encodable(value) for value in values], arrow_type)


def _encodable(value: Any) -> Any:
    """A file name that is not UTF-8 reaches an error text as lone surrogates, which Arrow refuses."""
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
