"""convert-fleet: a build system for models. Only the names in `__all__` are public."""

from importlib import import_module
from typing import Any

# Each is imported when first used, so that importing the package loads no other library.
_HOMES = {
    "load_zoo": "pipeline.zoo.reader",
    "Zoo": "pipeline.zoo.schema",
    "plan": "pipeline.api",
    "Plan": "pipeline.fleet.plan",
    "run": "pipeline.api",
    "RunReport": "pipeline.reports.rows",
    "read_report": "pipeline.reports.run_files",
    "load": "pipeline.runtime.load",
    "GoldenTensor": "pipeline.runtime.golden_tensor",
    "read_history": "pipeline.reports.run_files",
    "PackedLinear": "pipeline.runtime.runners.vulkan.packed",
    "FleetError": "pipeline.core.errors",
    "UsageError": "pipeline.core.errors",
    "ZooError": "pipeline.core.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
