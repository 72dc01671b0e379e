"""A Vulkan device through wgpu: buffers, compute dispatches, and the limits on both."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pipeline.core.errors import ModelError, UnschedulableError, import_extra

Shape = tuple[int, ...]

_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
# Mesa's software driver leaves a shader's loops, with no error, after 65,535 turns in all.
_SOFTWARE_LOOP_TURNS = 65_000
_SESSION_FOLDER = "XDG_RUNTIME_DIR"
_ADDRESSABLE_BYTES = 2**31  # shaders index with 32 bits

# Every shader starts with this. Workgroups are numbered along two axes, since each axis has a limit.
_PRELUDE = """
struct Place {
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
}
fn group_index(place: Place) -> u32 { return place.group.y * place.groups.x + place.group.x; }
"""


@dataclass(frozen=True)
class Tensor:
    """float32 values on the device, in C order. Quantized values are whole numbers among them."""

    buffer: Any
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Dispatch:
    pipeline: Any
    bindings: Any
    grid: tuple[int, int]


class VulkanDevice:
    def __init__(self, adapter: Any) -> None:
        self.name = f"{adapter.info['device']}, Vulkan driver {adapter.info['description']}"
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self._device = adapter.request_device_sync(required_limits=adapter.limits)
        self.limits = dict(self._device.limits)
        self._pipelines: dict[str, Any] = {}

    def empty(self, shape: Shape) -> Tensor:
        return Tensor(self._buffer(4 * math.prod(shape), f"A tensor of shape {list(shape)}"), shape)

    def upload(self, array: np.ndarray, what: str) -> Any:
        """A new buffer with the array's bytes."""
        buffer = self._buffer(array.nbytes, what)
        self.write(buffer, array)
        return buffer

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = self.empty(array.shape)
        self.write(tensor.buffer, array.astype(np.float32, copy=False))
        return tensor

    def write(self, buffer: Any, array: np.ndarray) -> None:
        if array.size:
            self._device.queue.write_buffer(buffer, 0, np.ascontiguousarray(array).reshape(-1))

    def read(self, tensor: Tensor) -> np.ndarray:
        """Waits for the work that was submitted."""
        if not tensor.size:
            return np.empty(tensor.shape, np.float32)
        data = self._device.queue.read_buffer(tensor.buffer, 0, 4 * tensor.size)
        return np.frombuffer(data, np.float32).reshape(tensor.shape)

    def prepare(
        self,
        shader: str,
        groups: int,
        settings: Sequence[int | float],
        buffers: Sequence[Any],
        turns: int = 0,
    ) -> Dispatch:
        """One run of a shader's `main`, on at least `groups` workgroups, each looping `turns` times.

        Binding 0 is a uniform with the settings, as u32 or f32 by their Python type. The buffers follow.
        """
        if self.is_software and turns > _SOFTWARE_LOOP_TURNS:
            raise self._over_limit(
                f"A sum takes {turns:,} turns of a loop", "a shader's loops", _SOFTWARE_LOOP_TURNS
            )
        grid = self._grid(groups)
        words = [np.float32(s).view(np.uint32) if isinstance(s, float) else s for s in settings]
        padded = np.array(words + [0] * (-len(words) % 4), np.uint32)
        uniform = self._device.create_buffer_with_data(data=padded, usage="UNIFORM")
        pipeline = self._pipeline(shader)
        entries = [
            {"binding": index, "resource": {"buffer": buffer, "offset": 0, "size": buffer.size}}
            for index, buffer in enumerate([uniform, *buffers])
        ]
        bindings = self._device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        return Dispatch(pipeline, bindings, grid)

    def submit(self, dispatches: Sequence[Dispatch]) -> None:
        """Each sees what those before it wrote."""
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for dispatch in dispatches:
            compute.set_pipeline(dispatch.pipeline)
            compute.set_bind_group(0, dispatch.bindings)
            compute.dispatch_workgroups(*dispatch.grid)
        compute.end()
        self._device.queue.submit([encoder.finish()])

    def _buffer(self, size: int, what: str) -> Any:
        for name in ("max-storage-buffer-binding-size", "max-buffer-size"):
            if size > (limit := min(self.limits[name], _ADDRESSABLE_BYTES)):
                raise self._over_limit(f"{what} takes {size:,} bytes", name, limit)
        return self._device.create_buffer(size=max(size, 16), usage="STORAGE|COPY_SRC|COPY_DST")

    def _grid(self, groups: int) -> tuple[int, int]:
        name = "max-compute-workgroups-per-dimension"
        limit = self.limits[name]
        rows = max(math.ceil(groups / limit), 1)
        if rows > limit:
            raise self._over_limit(f"A layer takes {groups:,} workgroups", f"{name}, squared,", limit**2)
        return math.ceil(groups / rows), rows

    def _pipeline(self, shader: str) -> Any:
        if shader not in self._pipelines:
            module = self._device.create_shader_module(code=_PRELUDE + shader)
            stage = {"module": module, "entry_point": "main"}
            self._pipelines[shader] = self._device.create_compute_pipeline(layout="auto", compute=stage)
        return self._pipelines[shader]

    def _over_limit(self, need: str, name: str, limit: int) -> ModelError:
        return ModelError(
            f"{need}, and on {self.name} the limit on {name} is {limit:,}",
            "Use a smaller batch or layer, or an adapter with a higher limit.",
        )


def vulkan_adapters() -> list[Any]:
    """The fastest kind first."""
    wgpu = import_extra("wgpu", "vulkan", "The vulkan backend")
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    # Left alone, wgpu also starts OpenGL. Mesa's driver for that makes its LLVM global to the process, and
    # PyTorch's exporter then crashes as it imports Triton, which has an LLVM of its own.
    with suppress(RuntimeError):  # wgpu has started already
        set_instance_extras(backends=["Vulkan"])
    with ExitStack() as stack:
        if _SESSION_FOLDER not in os.environ:  # Mesa would print an error for each attempt to find a desktop
            os.environ[_SESSION_FOLDER] = os.devnull
            stack.callback(os.environ.pop, _SESSION_FOLDER)
        found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] == "Vulkan"]
    return sorted(found, key=lambda adapter: _BEST_FIRST.index(adapter.info["adapter_type"]))


@cache
def default_device() -> VulkanDevice:
    """One for the process, so that each shader is compiled once."""
    adapters = vulkan_adapters()
    if not adapters:
        raise UnschedulableError(
            "This machine has no Vulkan adapter",
            "Install its GPU's Vulkan driver, or for one that needs no GPU: "
            "apt install mesa-vulkan-drivers libvulkan1.",
        )
    return VulkanDevice(adapters[0])
