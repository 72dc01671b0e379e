"""What an attribute of a module carries besides containers: a helper's fields, a function's captures."""

import functools
import inspect
from contextlib import suppress
from typing import Any

from pipeline.models.user_errors import is_users


def held_by(value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if inspect.isfunction(value):
        return _captured(value) if is_users(value.__code__.co_filename) else {}
    if inspect.isclass(value) or inspect.ismodule(value):
        return {}
    return dict(getattr(value, "__dict__", {}))


def _captured(function: Any) -> dict[str, Any]:
    captured = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that was never set
            captured[name] = cell.cell_contents
    return captured
