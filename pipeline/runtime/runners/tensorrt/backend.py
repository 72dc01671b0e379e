"""What a TensorRT engine is tied to, and where it loads."""

import platform
import sys
from pathlib import Path
from types import ModuleType

from pipeline.core import hardware
from pipeline.core.backends import Traits
from pipeline.core.errors import UnschedulableError
from pipeline.core.variants import BuiltFor
from pipeline.runtime.runners.protocol import PLUGINS_FOLDER, Runner
from pipeline.runtime.runners.tensorrt import engine as engines
from pipeline.runtime.runners.tensorrt.library import load_plugins

AMPERE = 80


class TensorRt:
    def __init__(self, traits: Traits, trt: ModuleType) -> None:
        self._traits = traits
        self._trt = trt

    def probe(self) -> BuiltFor:
        found: BuiltFor = {"version": self._trt.__version__, "platform": _platform()}
        # TensorRT times kernels on the GPU in front of it. TensorRT-RTX compiles them when an engine loads.
        if self._traits.gpu == "required":
            device = hardware.probe_device()
            found |= {"gpu": device.name, "compute_capability": device.compute_capability}
        return found

    def load_refusal(self, built_for: BuiltFor) -> str | None:
        if built_for["platform"] != _platform():
            return f"The engine was built on {built_for['platform']}, and this machine is {_platform()}."
        if not version_fits(built_for, self._trt.__version__):
            return (
                f"The engine was built with {self._traits.name} {built_for['version']}, "
                f"and this machine has {self._trt.__version__}."
            )
        try:
            device = hardware.probe_device()
        except UnschedulableError as no_gpu:
            return str(no_gpu)
        return _device_refusal(built_for, device)

    def open(self, folder: Path, threads: int = 1) -> Runner:
        runs_on = f"{self._traits.name} {self._trt.__version__} on {hardware.probe_device().name}"
        load_plugins(self._trt, folder / PLUGINS_FOLDER)
        return engines.load_engine(self._trt, folder / self._traits.artifact, runs_on)


def _platform() -> str:
    return f"{sys.platform}-{platform.machine()}"


def version_fits(built_for: BuiltFor, installed: str) -> bool:
    built, here = _release(built_for["version"]), _release(installed)
    if built_for["version_compatible"]:
        return here[0] == built[0] and here >= built
    return here == built


def _release(version: str) -> list[int]:
    """Without a packaging suffix such as `.post1`, which leaves the library as it was."""
    return [int(part) for part in version.split(".") if part.isdigit()]


def _device_refusal(built_for: BuiltFor, device: hardware.Device) -> str | None:
    here = f"this machine has {device.name} (sm{device.compute_capability})"
    level, capability = built_for["hardware_compatible"], built_for["compute_capability"]
    if level == "ampere_plus":
        fits, wanted = device.compute_capability >= AMPERE, f"sm{AMPERE} and newer"
    elif level is None and "gpu" in built_for:
        fits, wanted = device.name == built_for["gpu"], f"{built_for['gpu']} (sm{capability})"
    else:
        fits, wanted = capability in (None, device.compute_capability), f"sm{capability}"
    return None if fits else f"The engine was built for {wanted}, and {here}."
