"""Building: what is refused, and what the file holds. None of it needs an adapter."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from pipeline.conversion.engine import builders
from pipeline.core.errors import ModelError
from pipeline.runtime.runners.vulkan.program import Program
from pipeline.runtime.runners.vulkan.tiling import pack
from tests.support.backend_graphs import WEIGHT, dense, graph, normal, request_for


@pytest.fixture
def build(tmp_path):
    def build(model):
        builders.build("vulkan", request_for(model, tmp_path))
        return tmp_path / "model.safetensors"

    return build


def test_the_artifact_is_one_reproducible_versioned_file_of_packed_weights(build):
    first = build(dense()).read_bytes()
    path = build(dense())
    assert path.read_bytes() == first
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["convert-fleet/vulkan"])["version"] == 1
    (weights,) = Program.load(path).weights.values()
    np.testing.assert_array_equal(weights.weight, pack(WEIGHT), strict=True)


def test_a_quantized_layer_stores_int8_once_and_reads_integers(build):
    model = graph(
        """g (float[batch, 8] x) => (float[batch, 8] y) {
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) real = DequantizeLinear(w, s, z)
            h = MatMul(d, real) y = MatMul(h, real)
        }""",
        s=np.float32(0.5),
        z=np.int8(0),
        w=np.eye(8, dtype=np.int8),
    )
    program = Program.load(build(model))
    assert [(step.op, step.options.get("encoding")) for step in program.steps] == [
        ("QuantizeLinear", None),
        ("Linear", [0.5, 0]),
        ("Linear", None),
    ]
    assert [weights.weight.dtype for weights in program.weights.values()] == [np.int8]
    assert all(constant.size == 1 for constant in program.constants.values())


def test_weights_in_a_hard_linked_second_file_are_read(build, tmp_path):
    request = request_for(dense(), tmp_path / "large")
    onnx.save(dense(), request.graph, save_as_external_data=True, location="model.onnx.data")
    (tmp_path / "link").hardlink_to(request.out / "model.onnx.data")
    builders.build("vulkan", request)
    assert (request.out / "model.safetensors").read_bytes() == build(dense()).read_bytes()


def test_every_operator_without_a_kernel_is_listed_with_its_modules(build, tmp_path):
    model = graph(
        """g (float[batch, 2, 4, 4] x) => (float[batch, 2, 4, 4] y) {
            ["stem.0/Conv"] a = Conv(x, k) ["stem.1/Relu"] b = Relu(a) ["stem.2/Conv"] c = Conv(b, k)
            ["attention/MatMul"] y = MatMul(c, c)
        }""",
        k=normal(2, 2, 1, 1),
    )
    with pytest.raises(ModelError) as error:
        build(model)
    assert error.value.cause == (
        "The vulkan backend cannot run Conv (stem.0, stem.2); "
        "MatMul with a second operand that is not a constant (attention)"
    )
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("(float16[n] x) => (float16[n] y) { y = Relu(x) }", "Relu with float16"),
        ("(int8[n] x) => (int8[n] y) { y = Div(x, x) }", "Div with int8"),
        ("(int64[n] x) => (float[n, 3] y) { y = Gather(w, x) }", r"Gather.*input or output of int64 \(x\)"),
        ("(float[n] x) => (int8[n] y) { y = Cast<to=3>(x) }", "a cast to int8"),
        ("(float[3, n] x) => (float[n, 3] y) { y = Gemm<transA=1>(x, w) }", "Gemm with transA"),
        ("(float[n, 3, 3] x) => (float[3] y) { y = ReduceSum<keepdims=0>(x, ends) }", "not next to each"),
        ("(float[n, 3] x) => (float[n, 1] y) { z, y = LayerNormalization(x, w) }", "more than one output"),
        ("(float[n] x) => (float[n] y) { r = RandomNormal<shape=[1]>() y = Add(x, r) }", "RandomNormal"),
    ],
)
def test_other_forms_are_refused(build, text, says):
    with pytest.raises(ModelError, match=says):
        build(graph(f"g {text}", w=normal(3, 3), ends=np.array([0, 2])))


def test_a_file_of_another_format_or_kind_is_refused(build, tmp_path):
    path = build(dense())
    path.write_bytes(path.read_bytes().replace(b'version\\": 1', b'version\\": 2'))
    with pytest.raises(ModelError, match="in Vulkan format 2"):
        Program.load(path)
    save_file({"weight": WEIGHT}, path)
    with pytest.raises(ModelError, match="not a Vulkan model"):
        Program.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ModelError, match="not a Vulkan model"):
        Program.load(path)


def test_without_an_adapter_nothing_runs_and_the_error_says_what_to_install(build, tmp_path):
    build(dense())
    script = """
import pathlib, sys
from pipeline.runtime.runners.registry import get_backend, load_refusal
print(load_refusal("vulkan", {"format": 1}))
get_backend("vulkan").open(pathlib.Path(sys.argv[1]))
"""
    no_drivers = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tmp_path / "none.json"))
    command = [sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, env=os.environ | no_drivers, capture_output=True, text=True)
    assert "apt install mesa-vulkan-drivers" in done.stdout
    assert "UnschedulableError: This machine has no Vulkan adapter" in done.stderr
