"""Saying at which line of a model's code something happened, and whose line that is."""

import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

_TORCH, _OURS, _INSTALLED, _STANDARD = (
    f"{folder}{os.sep}"
    for folder in (
        Path(torch.__file__).parent,
        Path(__file__).parents[3],
        *map(sysconfig.get_path, ("purelib", "stdlib")),
    )
)
_LAYERS = f"{Path(_TORCH, 'nn', 'modules')}{os.sep}"
_MACHINERY = ("numpy", "sympy", "onnx", "onnx_ir", "onnxscript", "typing_extensions")


class Line(NamedTuple):
    file: str
    number: int | None

    @property
    def is_users(self) -> bool:
        return is_users(self.file)

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number or 0).strip()
        if not (inside := _within_library(self.file)):
            return f"{self.file}:{self.number} (`{code}`){' in your code' if self.is_users else ''}"
        package = Path(inside).parts[0].removesuffix(".py")
        version = getattr(sys.modules.get(package), "__version__", "")
        return f"{inside}:{self.number} (`{code}`) in the library {package} {version}".rstrip()


def is_users(file: str) -> bool:
    return not file.startswith((_OURS, _STANDARD, "<")) and not _within_library(file)  # "<" is generated code


def is_model_code(file: str) -> bool:
    """The user's, a library of models', or a stock layer's: not what runs or traces them."""
    if file.startswith((_TORCH, _OURS)):
        return file.startswith(_LAYERS) and Path(file).name not in ("module.py", "container.py")
    inside = _within_library(file)
    return inside.partition(os.sep)[0].removesuffix(".py") not in _MACHINERY if inside else is_users(file)


def _within_library(file: str) -> str:
    if file.startswith(_TORCH):
        return f"torch{os.sep}{file.removeprefix(_TORCH)}"
    if file.startswith(_INSTALLED):
        return file.removeprefix(_INSTALLED)
    return file.partition("/site-packages/")[2] or file.partition("/dist-packages/")[2]


def place(file: str, line: int | None) -> str:
    return str(Line(file, line))


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def model_lines(stack: Iterable[tuple[str, int | None]]) -> list[Line]:
    """Of a stack that has its outermost call first, and in that order."""
    return [Line(file, number) for file, number in stack if is_model_code(file)]


def lines_of(error: BaseException) -> list[Line]:
    return model_lines((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__))


def where(error: BaseException) -> str:
    """The innermost line of the user's code, or else of a library of models."""
    lines = lines_of(error)
    own = [line for line in lines if line.is_users] or [x for x in lines if not x.file.startswith(_TORCH)]
    return str(own[-1]) if own else ""


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    told = lines[:2] if lines[0].endswith(":") else lines[:1]
    return f"{type(error).__name__}: {' '.join(line.strip() for line in told)[:400]}"


def located(error: BaseException) -> str:
    at = where(error)
    return summary(error) + (f", at {at}" if at else "")
