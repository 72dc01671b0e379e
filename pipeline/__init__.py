"""convert-fleet: a build system for models. Only the names in `__all__` are public."""

from importlib import import_module
from typing import Any

# Each is imported when first used, so that importing the package loads no other library.
_HOMES = {
    "load_zoo": "pipeline.zoo.reader",
    "Zoo": "pipeline.zoo.schema",
    "plan": "pipeline.api",
    "Plan": "pipeline.planning.plan",
    "run": "pipeline.api",
    "RunReport": "pipeline.reports.rows",
    "read_report": "pipeline.reports.files",
    "load": "pipeline.releases.load",
    "GoldenTensor": "pipeline.tensors.golden",
    "read_history": "pipeline.reports.files",
    "PackedLinear": "pipeline.backends.vulkan.packed",
    "FleetError": "pipeline.errors",
    "UsageError": "pipeline.errors",
    "ZooError": "pipeline.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
