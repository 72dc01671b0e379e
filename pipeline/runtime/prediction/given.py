"""What a caller may give as raw data, and whether that is one sample or several."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import ModelError, SampleError
from pipeline.runtime.media import CHANNEL_COUNTS
from pipeline.runtime.preprocess.conforming import as_array
from pipeline.runtime.preprocess.raw import RawKind, is_media

_FORMS = {
    "text": "a str, or two of them as a pair",
    "images": "a file's path or bytes, a PIL image, or uint8 pixels from 0 to 255",
    "audio": "a file's path or bytes, or a 1-D array of floats from -1 to 1",
}
_PREPARED = "Arrays that are the model's inputs already go in a dict."


def samples_of(given: Any, kind: RawKind, is_grey: bool) -> Iterable[Any] | None:
    """None if it is one sample. `is_grey` says that the model's images have one channel."""
    if hasattr(given, "columns"):  # iterating over it would give their names
        raise ModelError("`predict` was given a table", "Give one of its columns, or a list of pairs.")
    if isinstance(given, str | os.PathLike) or is_media(given) or not isinstance(given, Iterable):
        return None
    if kind != "text" and isinstance(given, io.IOBase):
        return None
    if not _is_numbers(given):
        return given
    shape = tuple(given.shape)  # type: ignore[attr-defined]
    is_stack_of_greys = len(shape) == 3 and shape[2] not in CHANNEL_COUNTS and (is_grey or shape[0] > 4)
    return given if kind == "images" and (len(shape) == 4 or is_stack_of_greys) else None


def is_two_texts(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and all(isinstance(text, str) for text in given)


def checked(value: Any, kind: RawKind) -> Any:
    """In a form that the preprocessors take."""
    if kind == "text":
        is_pair = len(value) == 2 if isinstance(value, list | tuple) else getattr(value, "shape", ()) == (2,)
        if isinstance(value, str) or (is_pair and all(isinstance(text, str) for text in value)):
            return tuple(value) if is_pair else value
    elif isinstance(value, str | os.PathLike):
        if not os.path.isfile(value):  # noqa: PTH113 (Path's raises on a long text)
            raise SampleError(f"there is no file {str(value)[:200]}", f"Give {_FORMS[kind]}.")
        return Path(value)
    elif isinstance(value, bytes) or (kind == "images" and is_media(value)):
        return value
    elif isinstance(value, io.IOBase) and isinstance(content := value.read(), bytes):
        return content
    if not _is_numbers(value):
        raise SampleError(f"it is of type {type(value).__name__}", f"Give {_FORMS[kind]}.")
    array = as_array(value)
    is_wave = array.ndim == 1 and array.dtype.kind == "f" and np.isfinite(array).all()
    if (kind == "images" and array.dtype == np.uint8) or (kind == "audio" and is_wave):
        return array
    raise SampleError(f"it is {array.dtype} {list(array.shape)}", f"Give {_FORMS[kind]}. {_PREPARED}")


def _is_numbers(value: Any) -> bool:
    """An array or a tensor, and not one of texts or objects."""
    is_tensor = hasattr(value, "detach") and hasattr(value, "shape")
    return is_tensor or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
