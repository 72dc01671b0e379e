import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError
from pipeline.runtime.runners.registry import get_backend, load_refusal


@pytest.mark.parametrize(
    ("backend", "precision", "capability", "says"),
    [
        ("tensorrt", "fp8", 80, "sm89 or newer"),
        ("tensorrt-rtx", "bf16", 75, "sm80 or newer"),
        ("onnxruntime", "fp8", None, "fp32, fp16, int8"),
        ("vulkan", "fp16", None, "fp32, int8"),
    ],
)
def test_a_precision_that_the_hardware_lacks_is_refused(backend, precision, capability, says):
    assert says in TRAITS[backend].refusal(precision, capability)


@pytest.mark.parametrize("capability", [89, 90, None])
def test_fp8_is_allowed_on_cards_that_have_it_and_on_unknown_ones(capability):
    assert TRAITS["tensorrt"].refusal("fp8", capability) is None


def test_a_cpu_judges_a_graph_as_it_is_deployed_only_where_that_hides_nothing():
    as_deployed = {(b.name, p) for b in TRAITS.values() for p in b.precisions if not b.is_emulated(p)}
    assert as_deployed == {("onnxruntime", precision) for precision in ("fp32", "int8", "int4")}


def test_the_installed_version_is_the_one_that_the_runtime_reports(rtx):
    assert TRAITS["tensorrt-rtx"].installed_version() == rtx.probe()["version"]


@pytest.mark.parametrize(
    ("backend", "extra"), [("tensorrt", "tensorrt"), ("tensorrt-rtx", "rtx"), ("vulkan", "vulkan")]
)
def test_a_missing_extra_is_named(monkeypatch, backend, extra):
    monkeypatch.setitem(sys.modules, TRAITS[backend].module, None)
    with pytest.raises(FleetError, match=rf"convert-fleet\[{extra}\]"):
        get_backend(backend)
    assert f"convert-fleet[{extra}]" in load_refusal(backend, {})


def test_the_gpu_tests_need_only_numpy_onnx_safetensors_and_a_runtime():
    script = """
import sys, pytest
missing = "torch ray pydantic msgspec boto3 onnx_ir onnxscript onnxruntime pyarrow hypothesis"
sys.modules.update(dict.fromkeys(missing.split()))
import pipeline.runtime.runners.tensorrt.backend, pipeline.runtime.runners.tensorrt.cuda
import pipeline.runtime.runners.vulkan.backend
assert "onnx" not in sys.modules, "a device that only runs models has none"
sys.exit(pytest.main(["--collect-only", "-qq", "-m", "gpu", "tests/runtime/runners"]))
"""
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3], env=environment)
