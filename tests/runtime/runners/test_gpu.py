"""Engines on a real card: `pytest -m gpu`. They need numpy, onnx, safetensors and either TensorRT."""

import shutil
import subprocess
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from pipeline.conversion.engine import builders
from pipeline.conversion.engine.request import BuilderOptions
from pipeline.conversion.speed.latency import clock_for, latencies_ms
from pipeline.core import hardware
from pipeline.core.errors import FleetError, ModelError, UnschedulableError
from pipeline.runtime.runners.registry import get_backend, load_refusal
from tests.support.backend_graphs import (
    TWO_PROFILES,
    WEIGHT,
    SharedInMemory,
    dense,
    dense_reference,
    graph,
    normal,
    request_for,
)
from tests.support.toy_generators import fed, on_the_cpu, toy_decoder, toy_encoder_decoder

pytestmark = pytest.mark.gpu

TF32 = {"rtol": 1e-2, "atol": 1e-2}  # an fp32 engine may multiply with 10 bits of mantissa
only_tensorrt = pytest.mark.parametrize("backend", ["tensorrt"], indirect=True)


@pytest.fixture(scope="module")
def device():
    try:
        return hardware.probe_device()
    except UnschedulableError as error:
        pytest.skip(error.cause)


@pytest.fixture(params=["tensorrt", "tensorrt-rtx"])
def backend(request, device):
    try:
        get_backend(request.param)
    except FleetError as error:
        pytest.skip(error.cause)
    if request.param == "tensorrt-rtx":
        import tensorrt_rtx

        if not hasattr(tensorrt_rtx.ComputeCapability, f"SM{device.compute_capability}"):
            pytest.skip(f"TensorRT-RTX does not build for {device}")
    return request.param


@pytest.fixture
def load(backend, device, tmp_path):
    def load(model, **fields):
        request = request_for(model, tmp_path, compute_capability=device.compute_capability, **fields)
        assert load_refusal(backend, builders.build(backend, request)) is None
        return closing(get_backend(backend).open(tmp_path))

    return load


def test_the_probe_agrees_with_nvidia_smi(device):
    if not shutil.which("nvidia-smi"):
        pytest.skip("nvidia-smi is not installed")
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    major, minor = divmod(device.compute_capability, 10)
    assert f"{device.name}, {major}.{minor}" in subprocess.check_output(query, text=True).splitlines()
    assert hardware.device_matches(device, hardware.canonical_gpu(device.name))


def test_an_engine_runs_at_every_corner_of_every_profile(load, device):
    inputs = [normal(batch, 32) for batch in (2, 32, 1, 16, 4)]
    with load(dense(), profiles=TWO_PROFILES) as engine:
        outputs = [engine({"x": x})["y"] for x in inputs]
        with pytest.raises(ModelError, match="cannot take"):
            engine({"x": normal(8, 32)})
        assert latencies_ms([engine], {"x": inputs[0]}, clock_for("tensorrt"))[0] > 0
        assert device.name in engine.runs_on
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_allclose(y, dense_reference(x), **TF32)


def test_integer_boolean_scalar_and_half_tensors_keep_their_types(load):
    model = graph(
        """g (int64[batch] ids, bool[batch] keep, float scale)
            => (float16[batch, 16] rows, bool[batch] drop) {
            picked = Gather(table, ids)
            scaled = Mul(picked, scale)
            rows = Cast<to=10>(scaled)
            drop = Not(keep)
        }""",
        table=WEIGHT,
    )
    ids, keep = np.array([31, 0, 7]), np.array([True, False, True])
    with load(model) as engine:
        outputs = engine({"ids": ids, "keep": keep, "scale": np.float32(2)})
    np.testing.assert_allclose(outputs["rows"], (2 * WEIGHT[ids]).astype(np.float16), rtol=2e-3, strict=True)
    np.testing.assert_array_equal(outputs["drop"], ~keep, strict=True)


def test_an_int8_engine_computes_what_its_graph_says(load):
    weight = np.round(WEIGHT * 100).clip(-127, 127).astype(np.int8)
    model = graph(
        """g (float[batch, 32] x) => (float[batch, 16] y) {
            q = QuantizeLinear(x, step, zero)
            rounded = DequantizeLinear(q, step, zero)
            real = DequantizeLinear<axis=1>(weight, steps, zeros)
            y = MatMul(rounded, real)
        }""",
        step=np.float32(0.25),
        zero=np.int8(0),
        weight=weight,
        steps=np.full(16, 0.01, np.float32),
        zeros=np.zeros(16, np.int8),
    )
    x = normal(4, 32)
    with load(model) as engine:
        np.testing.assert_allclose(engine({"x": x})["y"], np.round(x * 4) / 4 @ (weight * 0.01), **TF32)


@pytest.mark.parametrize(("toy", "source"), [(toy_decoder, None), (toy_encoder_decoder, [[1, 2], [3, 4]])])
def test_a_cache_on_the_device_gives_the_logits_of_one_in_arrays(backend, device, tmp_path, toy, source):
    pytest.importorskip("msgspec")
    graphs, engines = toy(), {}
    with ExitStack() as stack:
        for name, (model, signature) in graphs.items():
            request = request_for(model, tmp_path / name, compute_capability=device.compute_capability)
            builders.build(backend, replace(request, signature=signature))
            engines[name] = stack.enter_context(closing(get_backend(backend).open(tmp_path / name)))
        logits = fed(replace(on_the_cpu(graphs), runs=engines), source)
    np.testing.assert_allclose(logits, fed(on_the_cpu(graphs), source), rtol=1e-2, atol=0.1)


@only_tensorrt
def test_an_output_whose_size_depends_on_the_data(load):
    with load(graph("g (float[batch] x) => (int64[1, n] y) { y = NonZero(x) }")) as engine:
        for values in ([0, 3, 0, 5], [0, 0], [1] * 8):
            found = engine({"x": np.array(values, np.float32)})["y"]
            np.testing.assert_array_equal(found, np.array(np.nonzero(values)), strict=True)


@only_tensorrt
def test_a_build_shares_its_timings_and_survives_damaged_ones(load):
    shared, x = SharedInMemory(), normal(4, 32)
    for damage in (False, True, False):
        with load(dense(), shared=shared) as engine:
            np.testing.assert_allclose(engine({"x": x})["y"], dense_reference(x), **TF32)
        ((name, timings),) = shared.items()
        assert timings not in (b"", b"damaged")
        if damage:
            shared[name] = b"damaged"


@only_tensorrt
@pytest.mark.parametrize(
    "options",
    [
        {"workspace": 2**28, "optimization_level": 0},
        {"version_compatible": True},
        {"hardware_compatible": "ampere_plus"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_builder_options(load, device, options):
    if "hardware_compatible" in options and device.compute_capability < 80:
        pytest.skip(f"{device} is older than Ampere")
    x = normal(4, 32)
    with load(dense(), options=BuilderOptions(**options)) as engine:
        np.testing.assert_allclose(engine({"x": x})["y"], dense_reference(x), **TF32)
