"""A report's table in the formats that other tools read."""

import csv
import io
import json
import re
from typing import Any

import pyarrow as pa

from pipeline.core.wording import printable
from pipeline.reports.arrow_form import finite, to_records

# A spreadsheet runs a cell that starts with one of these, or with its full-width form, even after spaces.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def to_parquet(table: pa.Table) -> bytes:
    import pyarrow.parquet

    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def to_csv(table: pa.Table) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_MINIMAL)
    writer.writerow(table.column_names)
    writer.writerows([_csv_cell(value) for value in record.values()] for record in to_records(table))
    return text.getvalue().encode()


def to_json(table: pa.Table) -> bytes:
    records = [{name: finite(value) for name, value in record.items()} for record in to_records(table)]
    return f"{json.dumps(records, indent=2, allow_nan=False)}\n".encode()


def to_markdown(table: pa.Table) -> bytes:
    """For people, so without the digests, the user's texts and the columns that no row fills."""
    records = to_records(table)
    for record in records:
        record["recommended"] = record.get("recommended") or None
    names = [name for name in table.column_names if name not in ("inputs", "continuations")]
    names = [name for name in names if any(record[name] not in (None, [], {}) for record in records)] or names
    rows = [
        names,
        ["---"] * len(names),
        *([_markdown_cell(record[name]) for name in names] for record in records),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows).encode()


EXPORTERS = {"parquet": to_parquet, "csv": to_csv, "json": to_json, "markdown": to_markdown}


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value)
    if not isinstance(value, str):
        return value
    text = "\n".join(map(printable, value.split("\n")))
    # Where `;` separates cells, as it does in many locales, a spreadsheet starts a cell after each one.
    text = re.sub(r"(?<=[;\n])(?=[\s\"]*[=+\-@])", "'", text)
    return f"'{text}" if _FORMULA.match(value) else text


def _markdown_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict):
        value = ", ".join(f"{name} {limit:g}" for name, limit in value.items())
    text = "" if value is None else " ".join(value) if isinstance(value, list) else str(value)
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(" ".join(text.split())))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
