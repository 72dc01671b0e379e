"""What the cell of a label means, however its file spells it."""

import ast
import math
import re
from contextlib import suppress
from typing import Any

from pipeline.conversion.data.records import SampleError

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "?"})
_LONGEST_LIST = 2**20  # in characters


def unpacked(label: Any) -> Any:
    """A CSV file holds a list or a mapping as its text."""
    if isinstance(label, str) and label.lstrip().startswith(("[", "{")) and len(label) <= _LONGEST_LIST:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := ast.literal_eval(label.strip()), list | dict) else label
    return label


def listed(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def number_in(value: Any) -> float | None:
    if isinstance(value, int | float):
        return float(value)
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in ("true", "false"):
        return float(text == "true")
    if not _NUMBER.fullmatch(text):
        return None
    if _MAY_BE_THOUSANDS.fullmatch(text):
        raise SampleError(
            f"its label {text} is not clearly a number", "Write it with a decimal point, or none."
        )
    return float(text.replace(",", "."))


def says_no_value(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _NO_VALUE
    return value is None or (isinstance(value, float) and math.isnan(value))


def shown(label: Any) -> str:
    text = repr(label.tolist() if hasattr(label, "tolist") else label)
    return text if len(text) <= 60 else f"{text[:57]}..."
