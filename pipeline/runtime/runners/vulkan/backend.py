"""Opening a Vulkan program. One artifact runs on any adapter."""

from pathlib import Path

from pipeline.core.backends import TRAITS
from pipeline.core.errors import UnschedulableError
from pipeline.core.variants import BuiltFor
from pipeline.runtime.runners.vulkan.device import default_device
from pipeline.runtime.runners.vulkan.program import FORMAT_VERSION, Program, version_refusal
from pipeline.runtime.runners.vulkan.runner import VulkanRunner

_FILE = TRAITS["vulkan"].artifact


class Vulkan:
    def __init__(self, wgpu_version: str) -> None:
        self._wgpu_version = wgpu_version

    def probe(self) -> BuiltFor:
        return {"version": self._wgpu_version, "format": FORMAT_VERSION}

    def load_refusal(self, built_for: BuiltFor) -> str | None:
        try:
            default_device()
        except UnschedulableError as no_adapter:
            return str(no_adapter)
        return version_refusal(built_for["format"])

    def open(self, folder: Path, threads: int = 1) -> VulkanRunner:
        return VulkanRunner(Program.load(folder / _FILE), default_device())
