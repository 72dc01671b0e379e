"""Copying only what a module's code names of the caller's other files, whose variables may be secrets."""

from collections.abc import Collection
from types import ModuleType
from typing import Any, NoReturn


class LeftOut:
    """Stands for a variable that the code does not name, so that a computed name cannot read a default."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(f"{self._name} was not copied with the module. Name it in the code that reads it.")

    __bool__ = __call__ = __eq__ = __float__ = __getitem__ = __index__ = __iter__ = __str__ = _refuse


def named_part(file: ModuleType, names: Collection[str]) -> dict[str, Any]:
    wanted = {*names, "__getattr__"} - {"__builtins__"}
    return {name: value for name, value in vars(file).items() if name in wanted}


def with_stand_ins(file: ModuleType, part: dict[str, Any]) -> dict[str, Any]:
    others = sorted(name for name in vars(file) if not name.startswith("__"))
    return {name: LeftOut(f"{file.__name__}.{name}") for name in others} | part
