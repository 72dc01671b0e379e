"""The state that TensorRT keeps for a whole process: one logger, and the registry of plugins."""

import ctypes
import hashlib
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.errors import FleetError

_loaded_plugins: set[tuple[ModuleType, str]] = set()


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
        if identity not in _loaded_plugins:
            _load_library(trt, path)
            _loaded_plugins.add(identity)


def _load_library(trt: ModuleType, path: Path) -> None:
    remedy = "Name in `builder.plugins` only libraries that were built for this TensorRT and platform."
    try:
        library = ctypes.CDLL(str(path))  # most libraries register their plugins as they load
    except OSError as failure:
        raise FleetError(f"The plugin library {path.name} does not load: {failure}", remedy) from failure
    if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
        registry = trt.get_plugin_registry()
        if not registry.load_library(str(path)):
            raise FleetError(f"TensorRT refuses the plugin library {path.name}: {take_errors(trt)}", remedy)
