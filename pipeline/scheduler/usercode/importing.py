"""Importing a user's code, and forgetting it again so that the next function's `nets.py` is its own."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.errors import ModelError
from pipeline.core.installed import is_installed

_folders: list[Path] = []  # those that are imported from now


@contextmanager
def imported_from(
    folders: list[Path], modules: set[str], entry: str, under: Path | None = None
) -> Iterator[Callable[..., Any]]:
    """The callable `module:name`. Until the block ends, `folders` come first, and supply `modules`."""
    hidden = unload(modules)
    path_before, sys.path[:] = list(sys.path), [*map(str, folders), *sys.path]
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    importlib.invalidate_caches()
    outer, _folders[:] = list(_folders), [*folders, *filter(None, [under]), *_folders]
    try:
        yield _find(entry)
    finally:
        _folders[:] = outer
        sys.dont_write_bytecode = wrote_bytecode
        sys.path[:] = [place for place in sys.path if place in path_before or is_installed(place)]
        unload(modules)
        sys.modules.update(hidden)


def without_code_folders(text: str) -> str:
    """What code derives from `__file__` differs between nodes and runs, though the code is the same."""
    for folder in _folders:
        text = text.replace(str(folder.resolve()), "<code>").replace(str(folder), "<code>")
    return text


def unload(top_level_names: set[str]) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in top_level_names]
    return {name: sys.modules.pop(name) for name in names}


def _find(entry: str) -> Callable[..., Any]:
    module_name, _, attribute = entry.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"{entry} needs the module {error.name}, which this worker cannot import",
            "Install it on every node, or keep it beside the file that imports it.",
        ) from error
    try:
        function: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        raise ModelError(
            f"{module.__file__} has no function or class named {attribute}", "Correct the name in the zoo."
        )
    return function
