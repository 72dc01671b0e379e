"""The bookkeeping around an engine, on a simulated device. test_gpu.py runs the same code on a real one."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline.core.errors import FleetError, ModelError
from pipeline.runtime.runners.tensorrt.engine import Engine, load_engine
from tests.support.toy_generators import VOCABULARY, fed, on_the_cpu, toy_decoder, toy_encoder_decoder


class Device:
    """CUDA's memory calls on host memory. As on a stream, a copy happens only when something waits for it."""

    def __init__(self, cudart, monkeypatch):
        self.memory, self.queued = {}, []
        self.allocations = self.uploaded = self.downloaded = 0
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
        self.allocations += 1
        block = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def drain(self):
        while self.queued:
            to, source, size = self.queued.pop(0)
            if self.holds(to, size):
                self.uploaded += size
            else:
                assert self.holds(source, size)
                self.downloaded += size
            ctypes.memmove(to, source, size)

    def holds(self, address, size):
        return any(start <= address <= start + len(block) - size for start, block in self.memory.items())

    def array(self, address, shape, dtype=np.float32):
        return np.ndarray(shape, dtype, self.memory[address])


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


class OfGraph(Doubler):
    """An engine that computes an ONNX graph, in the simulated device's memory."""

    def __init__(self, trt, device, model, signature):
        super().__init__(trt, device)
        self.graph, self.signature, self.shapes = ReferenceEvaluator(model), signature, {}
        self.specs = {spec.name: spec for spec in signature.inputs}
        self.names = [*self.specs, *self.graph.output_names]
        self.num_io_tensors, self.num_optimization_profiles = len(self.names), len(signature.profiles)

    def get_tensor_name(self, index):
        return self.names[index]

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode.INPUT if name in self.specs else self.trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self.trt.int64 if name == "input_ids" else self.trt.float32

    def get_tensor_shape(self, name):
        if name in self.specs:
            return self.trt.Dims([-1] * len(self.specs[name].shape))
        zeros = {name: np.zeros(self.shapes[name], spec.dtype) for name, spec in self.specs.items()}
        return self.trt.Dims(self.graph.run([name], zeros)[0].shape)

    def get_tensor_profile_shape(self, name, profile):
        return [self.signature.shapes(point, profile)[name] for point in ("min", "opt", "max")]

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        low, _, high = self.get_tensor_profile_shape(name, self.active_optimization_profile)
        return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))

    def execute_async_v3(self, stream):
        self.device.drain()
        assert len({self.addresses[name] for name in self.names}) == len(self.names)
        inputs = {
            name: self.device.array(self.addresses[name], self.shapes[name], spec.dtype)
            for name, spec in self.specs.items()
        }
        for name, array in zip(self.graph.output_names, self.graph.run(None, inputs), strict=True):
            self.device.array(self.addresses[name], array.shape)[:] = array
        return True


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


def simulated(trt, device, graphs):
    from pipeline.runtime.runners.tensorrt.cuda import CudaStream

    engines = {
        name: Engine(trt, None, OfGraph(trt, device, *each), CudaStream(), "a simulation")
        for name, each in graphs.items()
    }
    return replace(on_the_cpu(graphs), runs=engines)


@pytest.mark.parametrize(("toy", "source"), [(toy_decoder, None), (toy_encoder_decoder, [[1, 2], [3, 4]])])
def test_only_tokens_go_to_the_device_and_only_the_last_logits_come_back(trt, device, toy, source):
    generator = simulated(trt, device, toy())
    np.testing.assert_array_equal(fed(generator, source), fed(on_the_cpu(toy()), source))

    kept_by_the_engines, logits = set(device.memory), 2 * VOCABULARY * 4
    with generator.start(source and {"input_ids": np.array(source)}, capacity=20) as sequences:
        device.downloaded = 0
        sequences.feed(np.ones((2, 3), np.int64), last_only=True)
        assert device.downloaded == logits
        sequences.feed(token := np.ones((2, 1), np.int64))
        device.allocations = device.uploaded = device.downloaded = 0
        for _ in range(16):
            sequences.feed(token)
        assert (device.allocations, device.uploaded, device.downloaded) == (0, 16 * token.nbytes, 16 * logits)
    assert set(device.memory) == kept_by_the_engines


def test_two_caches_on_one_engine_do_not_meet_and_may_outlive_it(trt, device):
    generator, tokens = simulated(trt, device, toy_decoder()), np.arange(8).reshape(2, 4, 1, 1)
    with generator.start() as one, generator.start() as other:
        made = [(one.feed(mine), other.feed(theirs)) for mine, theirs in zip(*tokens, strict=True)]
        generator.runs["model"].close()
        with pytest.raises(ModelError, match="has been closed"):
            one.feed(tokens[0, 0])
    assert not device.memory
    for own, logits in zip(tokens, zip(*made, strict=True), strict=True):
        with on_the_cpu(toy_decoder()).start() as alone:
            np.testing.assert_array_equal(logits, [alone.feed(token) for token in own])
