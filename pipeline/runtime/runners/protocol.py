"""What every backend does: say what it is, build an artifact from a graph, and run that artifact."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pipeline.core.signature import Signature

# As in tensors/batches.py, which needs more than a bare GPU machine has.
Arrays = dict[str, np.ndarray]

# Beside an artifact: the plugin libraries that it needs in order to load.
PLUGINS_FOLDER = "plugins"


class SharedFiles(Protocol):
    """Files that builds on all nodes share in order to save time. Any of them may be lost."""

    def read_shared(self, name: str) -> bytes | None: ...

    def write_shared(self, name: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class BuilderOptions:
    workspace: int | None = None  # bytes
    optimization_level: int | None = None
    version_compatible: bool = False
    hardware_compatible: str | None = None  # ampere_plus or same_compute_capability


@dataclass(frozen=True)
class BuildRequest:
    graph: Path  # the ONNX file
    signature: Signature
    out: Path  # the folder to write to; it already holds the plugins
    compute_capability: int | None = None
    options: BuilderOptions = BuilderOptions()
    shared: SharedFiles | None = None
    # Each node's PyTorch module path, by node name. A function, since finding them reads the graph.
    module_paths: Callable[[], Mapping[str, str]] = dict


class Runner(Protocol):
    """A loaded artifact. The arrays that it returns are the caller's to keep."""

    runs_on: str  # the runtime and the device

    def __call__(self, inputs: Arrays) -> Arrays: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def probe(self) -> dict[str, Any]:
        """Whatever about this machine decides an artifact's content. `version` is the runtime's."""

    def build(self, request: BuildRequest) -> dict[str, Any]:
        """Write the artifact, and return what it was built for, as JSON values."""

    def load_refusal(self, built_for: Mapping[str, Any]) -> str | None:
        """Why this machine cannot load an artifact of which `build` said this, or None if it can."""

    def open(self, folder: Path, threads: int = 1) -> Runner:
        """Load the artifact in a release's folder. Raises UnschedulableError if nothing here can run it."""
