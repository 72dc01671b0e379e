"""convert-fleet: a build system for models. Only the names in `__all__` are public."""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

# The stub lists the public names for type checkers. Here each is imported when it is first used,
# so that importing the package loads no other library.
_IMPORTS = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
_HOMES = {name.name: statement.module for statement in _IMPORTS for name in statement.names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        from pipeline.core.errors import needs_full_install

        if advice := needs_full_install(error):
            error.add_note(str(advice))
        raise


def __dir__() -> list[str]:
    return sorted(__all__)
