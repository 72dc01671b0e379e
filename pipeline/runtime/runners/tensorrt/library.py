"""The state that TensorRT keeps for a whole process: one logger, and the registry of plugins."""

import ctypes
import hashlib
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.errors import FleetError

_plugin_failures: dict[tuple[ModuleType, str], str | None] = {}  # of each library that was loaded, by digest
_REMEDY = "Name in `builder.plugins` only libraries that were built for this TensorRT and platform."


@cache
def get_logger(trt: ModuleType) -> Any:
    """TensorRT keeps the first logger that it is given, and says why a call failed only there."""
    severities = trt.ILogger.Severity

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (severities.INTERNAL_ERROR, severities.ERROR):
                self.errors.append(message.strip())
            elif severity != severities.WARNING:
                return
            print(f"[{trt.__name__}] {message}", file=sys.stderr)

    return Logger()


def take_errors(trt: ModuleType) -> str:
    """The errors that were logged since the last call, each once."""
    errors = get_logger(trt).errors
    text = " ".join(dict.fromkeys(errors))
    errors.clear()
    return text or "it logged no error"


def load_plugins(trt: ModuleType, folder: Path) -> None:
    """Register TensorRT's own plugins, then those of each library in the folder, if there is one."""
    trt.init_libnvinfer_plugins(get_logger(trt), "")
    for path in sorted(folder.glob("*")):
        # The same library comes by a new path with each build, and may register its plugins only once.
        identity = (trt, hashlib.sha256(path.read_bytes()).hexdigest())
        if identity not in _plugin_failures:
            _plugin_failures[identity] = _register(trt, path)
        if failure := _plugin_failures[identity]:
            raise FleetError(
                f"TensorRT refuses the plugin library {path.name}: {failure}",
                f"{_REMEDY} Give each build of one plugin a process of its own.",
            )


def _register(trt: ModuleType, path: Path) -> str | None:
    """Why its plugins were not registered, if so. An engine would run another library's in their place."""
    registry = trt.get_plugin_registry()
    before, came_with_another = len(registry.all_creators), _is_loaded(path)
    take_errors(trt)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as failure:
        raise FleetError(f"The plugin library {path.name} does not load: {failure}", _REMEDY) from failure
    if len(registry.all_creators) > before:
        return None  # it registered them as it loaded, and `load_library` would fail for that
    if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
        return None if registry.load_library(str(path)) else take_errors(trt)
    # The registry turns down a name that it has without a word. A library of helpers never asks it.
    if not came_with_another and b"getPluginRegistry\0" in path.read_bytes():
        return "it registered no plugin, as happens when their names are taken"
    return None


def _is_loaded(path: Path) -> bool:
    try:
        ctypes.CDLL(str(path), os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows cannot be asked
        return False
    return True
