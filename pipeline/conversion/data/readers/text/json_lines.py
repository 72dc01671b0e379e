"""Reading JSON Lines files, and JSON files that hold one value."""

import json
from collections.abc import Iterable
from functools import partial
from itertools import tee
from typing import Any

import numpy as np

from pipeline.conversion.data.readers.features import feature_columns, unflattened
from pipeline.conversion.data.readers.reading import Reading, blamed_on
from pipeline.conversion.data.readers.spread import Part
from pipeline.conversion.data.readers.text.json_documents import samples_of
from pipeline.conversion.data.readers.text.lines import (
    MAX_LINE_CHARACTERS,
    Portion,
    all_lines,
    filled_lines,
    text_parts,
)
from pipeline.conversion.data.records import DataFile, Record, SampleError
from pipeline.core.errors import ModelError
from pipeline.runtime.preprocess.conforming import some


def json_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    def finish(rows: Iterable[Record]) -> Iterable[Record]:
        values = (Record(where, parsed(text, where)) for where, text in rows)
        return _with_features_joined(reading.labels.out_of_rows(values), reading)

    return text_parts(partial(_json_texts, reading=reading), files, reading, finish)


def _json_texts(file: DataFile, portion: Portion, reading: Reading) -> Iterable[Record]:
    filled = ((number, line.strip()) for number, line in enumerate(all_lines(file), 1) if line.strip())
    first_number, first = next(filled, (0, ""))
    is_json = file.path.suffix.lower() == ".json"
    is_array = first.startswith("[") and (is_json or not first.endswith("]"))
    is_object = is_json and first.startswith("{") and not (first.endswith("}") and next(filled, None))
    if (is_array or is_object) and file.path.stat().st_size <= MAX_LINE_CHARACTERS:
        with blamed_on(file):
            samples = samples_of(parsed("".join(all_lines(file)), file.shown, "Save it again."), reading)
        items = portion.thinned(file, enumerate(samples))
        return (Record(f"{file.shown}, sample {number}", json.dumps(item)) for number, item in items)
    if first:  # In a value that spans lines, a line from the middle could pass for a sample.
        parsed(first, f"{file.shown}, line {first_number}")
    return filled_lines(file, portion)


def _with_features_joined(rows: Iterable[Record], reading: Reading) -> Iterable[Record]:
    """Objects of single numbers are a table's rows. The first decides the order of the columns."""
    rows, ahead = tee(rows)
    where, first = next(ahead, Record("", None))
    del ahead
    is_flat = isinstance(first, dict) and not any(isinstance(cell, list | dict) for cell in first.values())
    numeric = [key for key, cell in first.items() if not isinstance(cell, str)] if is_flat else []
    if reading.raw or not numeric or reading.has_inputs(list(first)):
        yield from reading.picked(rows)
        return
    specs = reading.layout.signature.inputs
    try:
        columns = feature_columns(list(first), numeric, reading)
        if not reading.columns:  # Tools sort an object's keys at will.
            order = some([name for own in columns.values() for name in own])
            reading.warnings[
                f"The data's features were taken as {order}. Set data.columns to fix their order."
            ] = None
        for where, row in rows:
            cells = {spec: [_number(row, name) for name in columns[spec.name]] for spec in specs}
            yield Record(where, {spec.name: unflattened(np.array(own), spec) for spec, own in cells.items()})
    except SampleError as error:
        raise error.at(where) from None


def _number(row: Any, name: str) -> int | float:
    if not isinstance(row, dict) or not isinstance(row.get(name), int | float):
        raise SampleError(f"it has no number under '{name}'", "Repair or remove it.")
    return row[name]


def parsed(text: str | bytes, where: str, remedy: str = "Put one whole value on each line.") -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it nests too deeply or has too long a number")
        raise ModelError(f"{where}: this is not JSON ({reason})", remedy) from None
