"""Reading JSON Lines files, and JSON files that hold one array."""

import json
from collections.abc import Iterable
from typing import Any

from pipeline.convert.data.readers.lines import (
    MAX_LINE_CHARACTERS,
    Portion,
    all_lines,
    filled_lines,
    text_parts,
)
from pipeline.convert.data.readers.reading import Reading
from pipeline.convert.data.readers.spread import Part
from pipeline.convert.data.records import DataFile, Record
from pipeline.core.errors import ModelError


def json_parts(files: list[DataFile], reading: Reading) -> list[Part]:
    def finish(rows: Iterable[Record]) -> Iterable[Record]:
        return reading.picked(Record(where, _parsed(text, where)) for where, text in rows)

    return text_parts(_json_texts, files, reading, finish)


def _json_texts(file: DataFile, portion: Portion) -> Iterable[Record]:
    filled = ((number, line.strip()) for number, line in enumerate(all_lines(file), 1) if line.strip())
    first_number, first = next(filled, (0, ""))
    is_array = first.startswith("[") and (file.path.suffix.lower() == ".json" or not first.endswith("]"))
    if is_array and file.path.stat().st_size <= MAX_LINE_CHARACTERS:
        items = portion.thinned(file, enumerate(_parsed("".join(all_lines(file)), file.shown)))
        return (Record(f"{file.shown}, sample {number}", json.dumps(item)) for number, item in items)
    if first:  # In a value that spans lines, a line from the middle could pass for a sample.
        _parsed(first, f"{file.shown}, line {first_number}")
    return filled_lines(file, portion)


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it nests too deeply or has too long a number")
        raise ModelError(
            f"{where}: this is not JSON ({reason})", "Put one whole value on each line."
        ) from None
