"""Saying where in the model's own code something happened."""

import linecache
import sysconfig
import traceback
from pathlib import Path

import torch

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("purelib", "stdlib")),
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[3]),
    "<",  # generated code
)


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and "/site-packages/" not in file


def place(file: str, line: int | None) -> str:
    return f"{file}:{line} (`{linecache.getline(file, line or 0).strip()}`)"


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def where(error: BaseException) -> str:
    """The innermost line of the user's code, or else of a forward() from a library of models."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users(frame.filename)]
    installed = [f for f in frames if f.name == "forward" and not f.filename.startswith(_NOT_THE_USERS[2:])]
    frame = next(reversed(own or installed), None)
    return place(frame.filename, frame.lineno) if frame else ""


def located(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    at = where(error)
    return f"{type(error).__name__}: {lines[0][:400]}" + (f", at {at}" if at else "")
