"""The Arrow form of a report's rows. The schemas are fixed, so that all runs read as one dataset."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, Literal, TypeVar

import pyarrow as pa

from pipeline.reports.rows import LayerRow, StageRow, VariantRow

# Raised when a column changes its meaning or type. A new column needs no new version.
FORMAT_VERSION = 1
VERSION_KEY = b"format_version"

TableName = Literal["variants", "stages", "layers"]
Row = TypeVar("Row", VariantRow, StageRow, LayerRow)

_TEXT, _FLOAT, _INTEGER = pa.string(), pa.float64(), pa.int64()


def _schema(**columns: pa.DataType) -> pa.Schema:
    shared = {"run_id": _TEXT, "model": _TEXT, "target": _TEXT, "precision": _TEXT}
    return pa.schema({**shared, **columns}, metadata={VERSION_KEY: str(FORMAT_VERSION)})


SCHEMAS: dict[TableName, pa.Schema] = {
    "variants": _schema(
        status=_TEXT,
        failed_stage=_TEXT,
        error=_TEXT,
        release=_TEXT,
        validated_on=_TEXT,
        cosine=_FLOAT,
        relative_error=_FLOAT,
        signal_error=_FLOAT,
        top1_agreement=_FLOAT,
        quantized_share=_FLOAT,
        calibration_samples=_INTEGER,
        artifact_bytes=_INTEGER,
        latency_ms=_FLOAT,
        backend=_TEXT,
        validation_data=_TEXT,
        warnings=pa.list_(_TEXT),
        inputs=pa.map_(_TEXT, _TEXT),
        deployed_error=_TEXT,
    ),
    "stages": _schema(
        stage=_TEXT,
        outcome=_TEXT,
        reason=_TEXT,
        node=_TEXT,
        attempts=_INTEGER,
        wall_s=_FLOAT,
        cpu_s=_FLOAT,
        gpu_s=_FLOAT,
        peak_rss_bytes=_INTEGER,
        started_at=_FLOAT,
        log=_TEXT,
        saved_s=_FLOAT,
    ),
    "layers": _schema(layer=_TEXT, op=_TEXT, dtype=_TEXT, range=_FLOAT, error=_FLOAT, reason=_TEXT),
}


def to_table(name: TableName, run_id: str, rows: Sequence[VariantRow | StageRow | LayerRow]) -> pa.Table:
    schema = SCHEMAS[name]
    columns = [_column(list(map(attrgetter(column.name), rows)), column.type) for column in list(schema)[1:]]
    return pa.Table.from_arrays([pa.repeat(run_id, len(rows)), *columns], schema=schema)


def to_rows(table: pa.Table, row_type: type[Row]) -> list[Row]:
    """Columns that a later version added are left out, and those that an earlier one lacked get defaults."""
    names = [field.name for field in fields(row_type) if field.name in table.column_names]
    columns = [_values(table[name]) for name in names]
    return [row_type(**dict(zip(names, values, strict=True))) for values in zip(*columns, strict=True)]


def to_records(table: pa.Table) -> list[dict[str, Any]]:
    columns = [_values(column) for column in table.columns]
    return [dict(zip(table.column_names, values, strict=True)) for values in zip(*columns, strict=True)]


def _values(column: pa.ChunkedArray) -> list[Any]:
    values = column.to_pylist()
    return [dict(pairs or ()) for pairs in values] if pa.types.is_map(column.type) else values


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
