"""What an attribute of a module carries besides containers: a helper's fields, captures, globals."""

import functools
import inspect
from collections.abc import Iterable
from contextlib import suppress
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from pipeline.conversion.checkpoint.module.user_errors import is_users

_DATA = (Number, str, dict, list, tuple, set, SimpleNamespace, np.ndarray, np.generic, torch.Tensor)


def held_by(value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if inspect.isfunction(value):
        return _captured(value) if is_users(value.__code__.co_filename) else {}
    if inspect.isclass(value) or inspect.ismodule(value):
        return {}
    slots = {
        name: getattr(value, name, None)
        for cls in type(value).__mro__
        if _is_from_user(cls)
        for name, member in vars(cls).items()
        if inspect.ismemberdescriptor(member)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def shared_data(classes: Iterable[type]) -> dict[str, Any]:
    """The globals and class attributes that the user's own classes among these can reach, less code."""
    found: dict[str, Any] = {}
    waiting: list[Any] = [base for cls in classes for base in cls.__mro__]
    seen = set()
    while waiting:
        owner = waiting.pop()
        if id(owner) in seen or not _is_from_user(owner):
            continue
        seen.add(id(owner))
        waiting.append(inspect.getmodule(owner))
        for name, value in vars(owner).items():
            if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
                waiting.append(value)
            elif not name.startswith("__") and (isinstance(value, _DATA) or _is_from_user(type(value))):
                found[f"{_short_name(owner)}.{name}"] = value
    return found


def _short_name(owner: Any) -> str:
    """Without the package, which transformers names after the folder that a model's code came from."""
    module = getattr(owner, "__module__", owner.__name__).rpartition(".")[2]
    return f"{module}:{getattr(owner, '__qualname__', '')}"


def _is_from_user(code: Any) -> bool:
    file = getattr(inspect.getmodule(code), "__file__", None)
    return bool(file and is_users(file))


def _captured(function: Any) -> dict[str, Any]:
    captured = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that was never set
            captured[name] = cell.cell_contents
    return captured
