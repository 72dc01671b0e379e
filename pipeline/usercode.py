"""Importing a user's code, and forgetting it again so that the next model's `nets.py` is its own."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.errors import ModelError
from pipeline.library_patches import LibraryWatch

# Whose code has patched a library. A process with any must not serve another model.
patchers: list[str] = []
_folders: list[Path] = []  # those that are imported from now


@contextmanager
def imported(folder: Path, entry: str) -> Iterator[Callable[..., Any]]:
    """The callable `module:name`, with `folder` first on the import path until the block ends."""
    local_names = {path.name.removesuffix(".py") for path in folder.iterdir()}
    watch = LibraryWatch()
    hidden = _unload(local_names)
    sys.path.insert(0, str(folder))
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    importlib.invalidate_caches()
    _folders.append(folder)
    try:
        yield _find(entry)
    finally:
        _folders.remove(folder)
        if watch.was_patched(folder):
            patchers.append(entry)
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        _unload(local_names)
        sys.modules.update(hidden)


def without_code_folders(text: str) -> str:
    """What code derives from `__file__` differs between nodes and runs, though the code is the same."""
    for folder in _folders:
        text = text.replace(str(folder.resolve()), "<code>").replace(str(folder), "<code>")
    return text


def _unload(top_level_names: set[str]) -> dict[str, ModuleType]:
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
