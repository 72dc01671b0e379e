"""Saying where in the model's own code an exception came from."""

import sysconfig
import traceback
from pathlib import Path

import torch

_NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def where(error: BaseException) -> str:
    """The innermost line of the user's code, or else of a model library, as `file:line (code)`."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*_NOT_THE_MODEL, "<"))
    ]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    models = [frame for frame in frames if Path(frame.filename).parent.parent.name in ("models", "timm")]
    if not (frame := next(reversed(own or models), None)):
        return ""
    return f"{frame.filename}:{frame.lineno} (`{frame.line}`)"


def located(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    place = where(error)
    return f"{type(error).__name__}: {lines[0][:400]}" + (f", at {place}" if place else "")
