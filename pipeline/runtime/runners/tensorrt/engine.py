"""Running an engine: the only code of this backend, with the device probe, that needs a physical GPU."""

import json
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pipeline.core.errors import FleetError, ModelError, import_extra
from pipeline.core.filenames import SCALARS_FILE
from pipeline.runtime.runners.protocol import LOGITS, Arrays, past_of
from pipeline.runtime.runners.tensorrt.device_cache import DeviceCache, OnDevice
from pipeline.runtime.runners.tensorrt.library import get_logger, take_errors

Shape = tuple[int, ...]
# For each input, the smallest and the largest shape that one profile takes.
Bounds = dict[str, tuple[Shape, Shape]]


def load_engine(trt: ModuleType, plan: Path, runs_on: str) -> "Engine":
    extra = "rtx" if trt.__name__ == "tensorrt_rtx" else "tensorrt"
    cuda = import_extra("pipeline.runtime.runners.tensorrt.cuda", extra, "Running an engine")
    take_errors(trt)
    runtime = trt.Runtime(get_logger(trt))
    runtime.engine_host_code_allowed = True  # a version-compatible plan carries its own runtime
    engine = runtime.deserialize_cuda_engine(plan.read_bytes())
    if engine is None:
        raise FleetError(
            f"{plan.name} does not load in {runs_on}: {take_errors(trt)}",
            "Run it with the TensorRT version and on the GPU model that it was built for.",
        )
    listed = plan.with_name(SCALARS_FILE)
    scalars = json.loads(listed.read_text()) if listed.exists() else ()
    return Engine(trt, runtime, engine, cuda.CudaStream(), runs_on, scalars)


def choose_profile(profiles: list[Bounds], shapes: dict[str, Shape]) -> int:
    """The first profile that takes these shapes."""
    for index, bounds in enumerate(profiles):
        if all(_within(shapes[name], *limits) for name, limits in bounds.items()):
            return index
    given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    taken = "; or ".join(
        ", ".join(f"{name} {list(low)} to {list(high)}" for name, (low, high) in bounds.items())
        for bounds in profiles
    )
    raise ModelError(f"The engine cannot take {given}. It takes {taken}", "Widen `dims` and build again.")


def _within(shape: Shape, low: Shape, high: Shape) -> bool:
    return len(shape) == len(low) and all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))


class Engine:
    """A deserialized engine with one execution context. Calls from several threads take turns."""

    def __init__(
        self,
        trt: ModuleType,
        runtime: Any,
        engine: Any,
        stream: Any,
        runs_on: str,
        scalars: Collection[str] = (),
    ) -> None:
        self.runs_on = runs_on
        self._scalars = scalars  # of shape [1] in the engine, and [] to its caller
        self._trt = trt
        self._lock = threading.Lock()
        self._runtime = runtime  # must outlive the engine, as the engine must the context
        self._engine = engine
        self._stream = stream
        self._context = engine.create_execution_context()
        self._require(self._context is not None, "create an execution context")

        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._dtypes = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._profiles = [
            {name: _bounds(engine, name, index) for name in self._inputs}
            for index in range(engine.num_optimization_profiles)
        ]
        self._allocator = _output_allocator(trt, stream)

    def __call__(self, inputs: Arrays) -> Arrays:
        feed = {name: self._input(name, inputs) for name in self._inputs}
        with self._lock:
            return self._execute(feed)

    def new_cache(self, capacity: int) -> DeviceCache:
        return DeviceCache(self._stream.new_buffers(), capacity)

    def run_on_cache(self, inputs: Arrays, held: DeviceCache, *, last_only: bool) -> np.ndarray:
        """The logits. The past is read where it lies on the device, and the present is left there."""
        kept = {name: held.kept[name] for name in self._inputs if name in held.kept}
        feed = {name: self._input(name, inputs) for name in self._inputs if name not in kept}
        with self._lock:
            self._bind_inputs(feed, kept)
            present = {}
            for name in self._outputs:
                if past := past_of(name):
                    present[past] = held.place(past, self._shape_of(name), self._dtypes[name].itemsize)
                    self._bind(name, present[past].address)
                else:
                    self._bind_output(name)
            batch, new, vocabulary = self._shape_of(LOGITS)
            self._require(self._context.execute_async_v3(self._stream.handle), "run the engine")
            logits = np.empty((batch, 1 if last_only else new, vocabulary), self._dtypes[LOGITS])
            if logits.shape[1] == new:
                self._stream.download(LOGITS, logits)
            else:
                for index, row in enumerate(logits):
                    self._stream.download(LOGITS, row, offset=((index + 1) * new - 1) * row.nbytes)
            self._stream.synchronize()
        held.kept |= present
        return logits

    def _bind_inputs(self, feed: Arrays, kept: Mapping[str, OnDevice]) -> None:
        if self._engine is None:
            raise ModelError("The engine has been closed", "Load it again.")
        shapes = {name: (kept[name] if name in kept else feed[name]).shape for name in self._inputs}
        profile = choose_profile(self._profiles, shapes)
        if profile != self._context.active_optimization_profile:
            switched = self._context.set_optimization_profile_async(profile, self._stream.handle)
            self._require(switched, f"switch to profile {profile}")
        for name, shape in shapes.items():
            self._require(self._context.set_input_shape(name, shape), f"take the shape of '{name}'")
            self._bind(name, kept[name].address if name in kept else self._stream.upload(name, feed[name]))

    def _execute(self, feed: Arrays) -> Arrays:
        self._bind_inputs(feed, {})
        shapes = {name: self._bind_output(name) for name in self._outputs}
        self._require(self._context.execute_async_v3(self._stream.handle), "run the engine")
        outputs = {}
        for name, shape in shapes.items():
            size = self._allocator.shapes.pop(name) if shape is None else shape
            outputs[name] = np.empty(() if name in self._scalars else size, self._dtypes[name])
            self._stream.download(name, outputs[name])
        self._stream.synchronize()
        return outputs

    def close(self) -> None:
        with self._lock:
            if self._engine is not None:
                self._context = self._engine = self._runtime = None  # released in this order
                self._stream.close()

    def _input(self, name: str, inputs: Arrays) -> np.ndarray:
        if name not in inputs:
            raise ModelError(f"The input '{name}' is missing", f"Pass {', '.join(self._inputs)}.")
        array = np.asarray(inputs[name], order="C")
        if array.dtype != self._dtypes[name]:
            raise ModelError(f"The input '{name}' is {array.dtype}", f"Pass it as {self._dtypes[name]}.")
        return array.reshape(1) if name in self._scalars else array

    def _bind_output(self, name: str) -> Shape | None:
        """Give the output its memory. None if its shape depends on the data, and so is known only later."""
        dims = self._context.get_tensor_shape(name)
        self._require(dims.__len__() >= 0, f"work out the shape of '{name}'")  # len() would raise
        shape = tuple(dims)
        if -1 in shape:
            self._require(self._context.set_output_allocator(name, self._allocator), f"bind '{name}'")
            return None
        address = self._stream.reserve(name, int(np.prod(shape)) * self._dtypes[name].itemsize)
        self._bind(name, address)
        return shape

    def _shape_of(self, output: str) -> Shape:
        """Of one that has to be known before the engine runs."""
        dims = self._context.get_tensor_shape(output)
        self._require(dims.__len__() >= 0 and -1 not in tuple(dims), f"work out the shape of '{output}'")
        return tuple(dims)

    def _bind(self, name: str, address: int) -> None:
        self._require(self._context.set_tensor_address(name, address), f"bind '{name}'")

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise ModelError(f"TensorRT cannot {action}: {take_errors(self._trt)}")


def _bounds(engine: Any, name: str, profile_index: int) -> tuple[Shape, Shape]:
    declared = tuple(engine.get_tensor_shape(name))
    if -1 not in declared:
        return declared, declared
    low, _, high = engine.get_tensor_profile_shape(name, profile_index)
    return tuple(low), tuple(high)


def _output_allocator(trt: ModuleType, buffers: Any) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shapes: dict[str, Shape] = {}

        def reallocate_output(
            self, name: str, memory: int, size: int, alignment: int, stream: int = 0
        ) -> int:
            return buffers.reserve(name, size)

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
