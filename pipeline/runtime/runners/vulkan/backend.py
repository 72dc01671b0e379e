"""The backend protocol over Vulkan. Building needs no adapter, and one artifact runs on any."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.core.errors import UnschedulableError
from pipeline.runtime.runners.protocol import BuildRequest
from pipeline.runtime.runners.traits import TRAITS
from pipeline.runtime.runners.vulkan.device import default_device
from pipeline.runtime.runners.vulkan.program import FORMAT_VERSION, Program, version_refusal
from pipeline.runtime.runners.vulkan.runner import VulkanRunner

_FILE = TRAITS["vulkan"].artifact


class Vulkan:
    def __init__(self, wgpu_version: str) -> None:
        self._wgpu_version = wgpu_version

    def probe(self) -> dict[str, Any]:
        return {"version": self._wgpu_version, "format": FORMAT_VERSION}

    def build(self, request: BuildRequest) -> dict[str, Any]:
        from pipeline.convert.engine.vulkan.compiling import (
            convert,  # a device that only runs models needs no onnx
        )

        convert(request.graph, request.module_paths()).save(request.out / _FILE)
        return {"format": FORMAT_VERSION}

    def load_refusal(self, built_for: Mapping[str, Any]) -> str | None:
        try:
            default_device()
        except UnschedulableError as no_adapter:
            return str(no_adapter)
        return version_refusal(built_for["format"])

    def open(self, folder: Path, threads: int = 1) -> VulkanRunner:
        return VulkanRunner(Program.load(folder / _FILE), default_device())
