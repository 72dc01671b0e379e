"""The bookkeeping around an engine, on a simulated device. test_gpu.py runs the same code on a real one."""

import ctypes

import numpy as np
import pytest

from pipeline.core.errors import FleetError, ModelError
from pipeline.runtime.runners.tensorrt.engine import Engine, load_engine


class Device:
    """CUDA's memory calls on host memory. As on a stream, a copy happens only when something waits for it."""

    def __init__(self, cudart, monkeypatch):
        self.memory, self.queued = {}, []
        done = cudart.cudaError_t.cudaSuccess
        calls = {
            "cudaStreamCreate": lambda: (done, cudart.cudaStream_t(7)),
            "cudaStreamDestroy": lambda stream: (done,),
            "cudaStreamSynchronize": lambda stream: self.drain() or (done,),
            "cudaMalloc": lambda size: (done, self.allocate(size)),
            "cudaFree": lambda address: self.memory.pop(address) and (done,),
            "cudaMemcpyAsync": lambda *copy: self.queued.append(copy[:3]) or (done,),
        }
        for name, call in calls.items():
            monkeypatch.setattr(cudart, name, call)

    def allocate(self, size):
        block = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def drain(self):
        while self.queued:
            to, source, size = self.queued.pop(0)
            assert size <= len(self.memory.get(to) or self.memory[source])
            ctypes.memmove(to, source, size)

    def array(self, address, shape):
        return np.ndarray(shape, np.float32, self.memory[address])


class Doubler:
    """An engine and its context: `twice` is 2x, and `positive` has as many values as x has above zero."""

    num_io_tensors, num_optimization_profiles, active_optimization_profile = 3, 2, 0
    batches = ((1, 2, 4), (16, 16, 32))

    def __init__(self, trt, device):
        self.trt, self.device = trt, device
        self.shape, self.addresses, self.allocators = (-1, 3), {}, {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return ("x", "twice", "positive")[index]

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode.INPUT if name == "x" else self.trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self.trt.float32

    def get_tensor_shape(self, name):
        return self.trt.Dims((-1,) if name == "positive" else self.shape)

    def get_tensor_profile_shape(self, name, profile):
        return [self.trt.Dims((batch, 3)) for batch in self.batches[profile]]

    def set_optimization_profile_async(self, profile, stream):
        self.active_optimization_profile = profile
        return True

    def set_input_shape(self, name, shape):
        low, _, high = self.batches[self.active_optimization_profile]
        self.shape = shape
        return low <= shape[0] <= high

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator
        return True

    def execute_async_v3(self, stream):
        self.device.drain()
        x = self.device.array(self.addresses["x"], self.shape)
        self.device.array(self.addresses["twice"], self.shape)[:] = 2 * x
        positive, allocator = x[x > 0], self.allocators["positive"]
        address = allocator.reallocate_output_async("positive", 0, positive.nbytes, 256, stream)
        self.device.array(address, positive.shape)[:] = positive
        allocator.notify_shape("positive", self.trt.Dims(positive.shape))
        return stream == 7


@pytest.fixture
def trt():
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def device(monkeypatch):
    from pipeline.runtime.runners.tensorrt.cuda import cudart

    return Device(cudart, monkeypatch)


@pytest.fixture
def engine(trt, device):
    from pipeline.runtime.runners.tensorrt.cuda import CudaStream

    return Engine(trt, None, Doubler(trt, device), CudaStream(), "a simulation")


def test_each_call_gets_a_profile_that_fits_and_outputs_of_its_own(engine):
    generator = np.random.default_rng(0)
    inputs = [generator.standard_normal((3, batch), np.float32).T for batch in (2, 32, 1, 16, 4)]
    inputs.append(-np.ones((1, 3), np.float32))
    outputs = [engine({"x": x}) for x in inputs]
    for x, output in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(output["twice"], 2 * x, strict=True)
        np.testing.assert_array_equal(output["positive"], x[x > 0], strict=True)


def test_closing_frees_the_device(engine, device):
    for batch in (1, 32):
        engine({"x": np.ones((batch, 3), np.float32)})
    assert len(device.memory) == 3
    engine.close()
    engine.close()
    assert not device.memory


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        ({"x": np.ones((8, 3), np.float32)}, r"x \[8, 3\]\. It takes x \[1, 3\] to \[4, 3\]; or x \[16, 3\]"),
        ({"x": np.ones(3, np.float32)}, r"cannot take x \[3\]"),
        ({"x": np.ones((2, 3))}, "'x' is float64. Pass it as float32"),
        ({}, "'x' is missing"),
    ],
)
def test_inputs_that_do_not_fit_never_reach_the_device(engine, device, inputs, says):
    with pytest.raises(ModelError, match=says):
        engine(inputs)
    assert not device.memory


def test_a_cuda_error_is_named(engine, monkeypatch):
    from pipeline.runtime.runners.tensorrt.cuda import cudart

    monkeypatch.setattr(
        cudart, "cudaMalloc", lambda size: (cudart.cudaError_t.cudaErrorMemoryAllocation, None)
    )
    with pytest.raises(FleetError, match="cudaErrorMemoryAllocation"):
        engine({"x": np.ones((2, 3), np.float32)})


def test_a_plan_that_does_not_load_is_an_error_with_the_runtimes_words(trt, tmp_path):
    (tmp_path / "model.plan").write_bytes(b"not an engine" * 100)
    with pytest.raises(FleetError, match=r"model\.plan does not load in this test: .*Error Code"):
        load_engine(trt, tmp_path / "model.plan", "this test")


def test_a_scalar_has_its_axis_only_inside_the_engine(trt, device):
    from pipeline.runtime.runners.tensorrt.cuda import CudaStream

    class OfOneValue(Doubler):
        num_io_tensors = 2

        def get_tensor_shape(self, name):
            return trt.Dims((1,))

        def set_input_shape(self, name, shape):
            return shape == (1,)

        def execute_async_v3(self, stream):
            device.drain()
            device.array(self.addresses["twice"], 1)[:] = 2 * device.array(self.addresses["x"], 1)
            return True

    engine = Engine(trt, None, OfOneValue(trt, device), CudaStream(), "a simulation", ["x", "twice"])
    np.testing.assert_array_equal(engine({"x": np.float32(3)})["twice"], np.float32(6), strict=True)
