"""Finding the samples in a JSON file that is one value, such as {"data": [...]}."""

from typing import Any

from pipeline.conversion.data.readers.reading import Reading
from pipeline.conversion.data.records import SampleError
from pipeline.runtime.preprocess.conforming import some

# As data sets, pandas and model servers call their list of samples.
_USUAL_KEYS = frozenset(
    {"data", "samples", "examples", "instances", "inputs", "items", "rows", "records", "annotations"}
    | {"dataframe_records", "dataframe_split"}
)


def samples_of(document: Any, reading: Reading) -> list[Any]:
    if reading.chat_in(document):
        return [document]
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if _is_a_sample(document, reading):
        return [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if (
        lists.keys() >= {"columns", "data"}
        and _all(list, lists["data"])
        and _all(str | int, lists["columns"])
    ):
        if any(len(row) != len(lists["columns"]) for row in lists["data"]):
            raise SampleError("its `data` has a row that is not as long as its `columns`", "Repair that row.")
        return [dict(zip(map(str, lists["columns"]), row, strict=True)) for row in lists["data"]]
    keys = [key for key in document if key.lower() in _USUAL_KEYS and isinstance(document[key], list | dict)]
    if not keys and len(lists) == len(document) > 1 and _are_columns(list(lists.values())):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    # Beside a text, a list of words is that sample's tags.
    has_text = reading.raw == "text" and any(isinstance(value, str) for value in document.values())
    keys = keys or [
        key for key in lists if lists[key] and _all(dict if has_text else dict | list | str, lists[key])
    ]
    if len(keys) > 1:
        raise SampleError(
            f"it is not clear which list holds the samples: it has {some(keys)}",
            "Keep one of them, or save the samples as one array or as JSON Lines.",
        )
    if keys and keys[0].lower() not in _USUAL_KEYS:
        reading.warnings[f"The data's only list, '{some(keys)}', was taken for its samples."] = None
    return samples_of(document[keys[0]], reading) if keys else [document]


def _is_a_sample(document: dict[str, Any], reading: Reading) -> bool:
    """Or a batch of them, with a list for each input."""
    if reading.has_inputs(list(reading.dotted(document))):
        return True
    if reading.raw == "text":
        return reading.names_text([key for key, value in document.items() if isinstance(value, str)])
    return 0 < len(reading.columns) == len(reading.layout.signature.inputs) and all(
        column in document for column in reading.columns
    )


def _are_columns(lists: list[list[Any]]) -> bool:
    return len(set(map(len, lists))) == 1 and all(_all(str | int | float | None, cells) for cells in lists)


def _all(kind: Any, values: list[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)
