"""What a backend's builder is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pipeline.core.signature import Signature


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
    also_for: tuple[int, ...] = ()  # further compute capabilities
    options: BuilderOptions = BuilderOptions()
    shared: SharedFiles | None = None
    # Each node's PyTorch module path, by node name. A function, since finding them reads the graph.
    module_paths: Callable[[], Mapping[str, str]] = dict
