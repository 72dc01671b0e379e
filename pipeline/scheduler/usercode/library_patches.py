"""Noticing that a user's code has replaced part of a library, which would reach the next model too."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

_WATCHED_MODULES = {"torch", "torch.functional", "torch._tensor", "numpy"}
_WATCHED_PACKAGES = ("torch.nn", "torchvision", "timm", "transformers", "PIL")
_MISSING = object()


class LibraryWatch:
    def __init__(self) -> None:
        self._before = {name: dict(namespace) for name, namespace in _namespaces()}
        self._settings = _settings()

    def was_patched(self, *users_folders: Path) -> bool:
        """Libraries wrap their own functions too, but those keep their names and are not in those folders."""
        prefixes = tuple(map(str, users_folders))
        for name, namespace in _namespaces():
            before = self._before.get(name, {})
            for attribute, value in list(namespace.items()):
                old = before.get(attribute, _MISSING)
                if value is old:
                    continue
                if _file_of(value).startswith(prefixes):
                    return True
                if callable(old) and not attribute.startswith("_") and _name_of(old) != _name_of(value):
                    return True
        return _settings() != self._settings


def _namespaces() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if module is not None and (name in _WATCHED_MODULES or name.startswith(_WATCHED_PACKAGES)):
            yield name, vars(module)
            for attribute, value in list(vars(module).items()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    yield f"{name}:{attribute}", vars(value)


def _file_of(value: Any) -> str:
    """Where a function or class was written. It asks for no attribute that a lazy module would import."""
    if issubclass(type(value), type):
        module = sys.modules.get(vars(value).get("__module__", ""))
        return (vars(module).get("__file__") if module else None) or ""
    if type(value) in (staticmethod, classmethod):
        return _file_of(value.__func__)
    if type(value) is partial:
        return _file_of(value.func)
    return value.__code__.co_filename if type(value) is FunctionType else ""


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", "")


def _settings() -> tuple[str, int]:
    torch, modules = sys.modules.get("torch"), sys.modules.get("torch.nn.modules.module")
    if torch is None or modules is None:
        return "torch.float32", 0
    hooks = sum(
        len(value)
        for name, value in vars(modules).items()
        if name.startswith("_global_") and name.endswith("hooks")
    )
    return str(torch.get_default_dtype()), hooks
