"""Running a program. Weights go to the device once, and only inputs and outputs cross to it in a call."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.core.errors import ModelError
from pipeline.runtime.runners.protocol import Arrays
from pipeline.runtime.runners.vulkan.device import Dispatch, Shape, Tensor, VulkanDevice
from pipeline.runtime.runners.vulkan.elementwise import prepare_concat, prepare_formula
from pipeline.runtime.runners.vulkan.linear import Linear
from pipeline.runtime.runners.vulkan.program import Dim, Port, Program, Step
from pipeline.runtime.runners.vulkan.row_kernels import ROW_KERNELS, prepare_rows
from pipeline.runtime.runners.vulkan.tiling import ArrayError


class VulkanRunner:
    """Keeps the buffers of the last input shapes for the next call. Calls from several threads take turns."""

    def __init__(self, program: Program, device: VulkanDevice) -> None:
        self.runs_on = f"vulkan on {device.name}"
        self._device = device
        self._inputs, self._outputs, self._steps = program.inputs, program.outputs, program.steps
        self._constants = {name: device.tensor(array) for name, array in program.constants.items()}
        self._linears = {name: Linear(device, weights) for name, weights in program.weights.items()}
        self._schedule: _Schedule | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: Arrays) -> Arrays:
        sizes: dict[str, int] = {}
        feed = {port.name: _checked_input(port, inputs, sizes) for port in self._inputs}
        shapes = {name: array.shape for name, array in feed.items()}
        with self._lock:
            if self._schedule is None or self._schedule.shapes != shapes:
                self._schedule = None  # frees its buffers first
                self._schedule = self._schedule_for(shapes, sizes)
            schedule = self._schedule
            for name, array in feed.items():
                self._device.write(schedule.inputs[name].buffer, array.astype(np.float32, copy=False))
            self._device.submit(schedule.dispatches)
            return {
                port.name: self._device.read(schedule.live[port.name]).astype(port.dtype, copy=False)
                for port in self._outputs
            }

    def close(self) -> None:
        self._constants, self._linears, self._schedule = {}, {}, None

    def _schedule_for(self, shapes: dict[str, Shape], sizes: dict[str, int]) -> "_Schedule":
        schedule = _Schedule(self._device, self._linears, self._constants, shapes, sizes)
        last_read = {name: index for index, step in enumerate(self._steps) for name in step.inputs}
        last_read |= {port.name: len(self._steps) for port in self._outputs}
        for index, step in enumerate(self._steps):
            try:
                schedule.add(step)
            except (ModelError, ValueError) as error:
                raise ModelError(f"In {step.layer}: {error}") from error
            for name in {name for name in step.inputs if last_read[name] == index}:
                del schedule.live[name]
        return schedule


class _Schedule:
    """The dispatches for one set of input shapes. A buffer is used again once its tensor has been read."""

    def __init__(
        self,
        device: VulkanDevice,
        linears: Mapping[str, Linear],
        constants: Mapping[str, Tensor],
        shapes: dict[str, Shape],
        sizes: dict[str, int],
    ) -> None:
        self._device, self._linears, self._sizes = device, linears, sizes
        self._buffers: list[Any] = []
        self.shapes = shapes
        self.inputs = {name: device.empty(shape) for name, shape in shapes.items()}
        self.live = {**constants, **self.inputs}
        self.dispatches: list[Dispatch] = []

    def add(self, step: Step) -> None:
        inputs, options = [self.live[name] for name in step.inputs], step.options
        x = inputs[0]
        if step.op == "View":
            y = Tensor(x.buffer, self._reshaped(x, options["shape"]) if "shape" in options else x.shape)
        elif step.op == "Linear":
            linear = self._linears[options["weights"]]
            y = self._allocate(linear.output_shape(x.shape))
            self.dispatches.append(linear.prepare(x, y, options.get("encoding")))
        elif step.op == "Concat":
            y = self._allocate(_joined([x.shape for x in inputs], options["axis"]))
            self.dispatches += prepare_concat(self._device, inputs, y, options["axis"])
        elif step.op in ROW_KERNELS:
            axes, shape = slice(*options["axes"]), list(x.shape)
            if step.op.startswith("Reduce"):
                shape[axes] = [1] * len(shape[axes]) if options["keepdims"] else []
            y = self._allocate(tuple(shape))
            self.dispatches.append(prepare_rows(self._device, step.op, x, y, axes, options.get("epsilon", 0)))
        else:
            at_least = self._resolved(options.get("shape", []))
            y = self._allocate(np.broadcast_shapes(at_least, *(x.shape for x in inputs)))
            self.dispatches.append(
                prepare_formula(self._device, step.op, inputs, y, options.get("numbers", ()))
            )
        self.live[step.output] = y

    def _allocate(self, shape: Shape) -> Tensor:
        taken = {id(tensor.buffer) for tensor in self.live.values()}
        for buffer in self._buffers:
            if id(buffer) not in taken and buffer.size >= 4 * math.prod(shape):
                return Tensor(buffer, shape)
        tensor = self._device.empty(shape)
        self._buffers.append(tensor.buffer)
        return tensor

    def _resolved(self, dims: list[Dim]) -> Shape:
        return tuple(self._sizes[dim] if isinstance(dim, str) else dim for dim in dims)

    def _reshaped(self, x: Tensor, dims: list[Dim]) -> Shape:
        return np.broadcast_to(0, (x.size,)).reshape(self._resolved(dims)).shape  # numpy's rules, no memory


def _joined(shapes: list[Shape], axis: int) -> Shape:
    if len({(shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ArrayError(f"{', '.join(str(list(shape)) for shape in shapes)} do not join on axis {axis}")
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _checked_input(port: Port, inputs: Arrays, sizes: dict[str, int]) -> np.ndarray:
    """Also adds the sizes of its dynamic dims to `sizes`."""
    wanted = f"Pass it as {port.dtype} of shape [{', '.join(map(str, port.shape))}]."
    if port.name not in inputs:
        raise ArrayError(f"The input '{port.name}' is missing", wanted)
    array = np.asarray(inputs[port.name])
    fits = array.ndim == len(port.shape) and all(
        sizes.setdefault(dim, size) == size if isinstance(dim, str) else dim in (-1, size)
        for dim, size in zip(port.shape, array.shape, strict=True)
    )
    if not fits or array.dtype != port.dtype:
        raise ArrayError(f"The input '{port.name}' is {array.dtype} of shape {list(array.shape)}", wanted)
    return array
