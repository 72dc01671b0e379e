"""Every name that we use from TensorRT exists in the oldest and the newest release that we support.

TensorRT's libraries are not on PyPI, but its Python bindings are. They can be imported and inspected,
though not called, when an empty library answers to the missing ones' names.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from tests.support.system import require

TOOLS = Path(__file__).parents[3] / ".tools" / "tensorrt-bindings"
WHEELS = [
    "tensorrt-cu12-bindings==10.0.1",
    "tensorrt-cu13-bindings==10.16.1.11",
    "tensorrt-cu13-bindings==11.4.0.106",
]
BOUND_ON_LOADING = [
    "getPluginRegistry",
    "getNvOnnxParserVersion",
    "getBuilderPluginRegistry",
    "initLibNvInferPlugins",
]

# What our code calls an object of each of TensorRT's classes.
CLASSES = {
    "trt": "",
    "builder": "Builder",
    "cache": "ITimingCache",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "engine": "ICudaEngine",
    "error": "ParserError",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
    "severities": "ILogger.Severity",
    "tensor": "ITensor",
}
LOOKED_UP_BY_TEXT = {
    "HardwareCompatibilityLevel.AMPERE_PLUS",
    "float32",
    "float16",
    "int64",
    "int32",
    "int8",
    "uint8",
    "bool",
}

FIND_MISSING = """
import importlib, json, operator, os, sys
sys.setdlopenflags(os.RTLD_LAZY)
module = importlib.import_module(sys.argv[1])
def exists(name):
    try:
        return operator.attrgetter(name)(module) is not None
    except AttributeError:
        return False
print(json.dumps([name for name in json.loads(sys.argv[2]) if not exists(name)]))
"""


def names_used(leaving_out=()):
    names = set(LOOKED_UP_BY_TEXT)
    for path in Path(pipeline.__file__).parent.glob("**/tensorrt/*.py"):
        for statement in ast.parse(path.read_text()).body:
            if getattr(statement, "name", None) in leaving_out:
                continue
            for node in ast.walk(statement):
                if isinstance(node, ast.Attribute):
                    owner, _, rest = ast.unparse(node).removeprefix("self._").partition(".")
                    if owner in CLASSES and rest.replace(".", "_").isidentifier():
                        names.add(f"{CLASSES[owner]}.{rest}".lstrip("."))
    return sorted(names)


def missing_from(module, names, **environment):
    command = [sys.executable, "-c", FIND_MISSING, module, json.dumps(names)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def fetch(wheel):
    folder = TOOLS / f"{wheel.replace('==', '-')}-{sys.implementation.cache_tag}"
    if not (folder / "tensorrt_bindings").exists():
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--retries=1"]
        done = subprocess.run([*pip, "--target", folder, wheel], capture_output=True, text=True)
        require(done.returncode == 0, f"pip cannot fetch {wheel}: {done.stderr[-300:]}")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("wheel", WHEELS)
def test_tensorrt_has_every_name(wheel, tmp_path):
    if sys.platform != "linux":
        pytest.skip("the bindings are imported with Linux's loader")
    require(shutil.which("cc"), "a C compiler is needed (apt install gcc)")
    source = "".join(f"void {name}(void) {{}}" for name in BOUND_ON_LOADING)
    subprocess.run(
        ["cc", "-shared", "-nostdlib", "-xc", "-", "-o", tmp_path / "empty.so"],
        input=source,
        text=True,
        check=True,
    )
    major = wheel.partition("==")[2].partition(".")[0]
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        (tmp_path / f"lib{library}.so.{major}").symlink_to("empty.so")

    names = [*names_used(leaving_out=["_configure_rtx"]), "Builder.no_such_name"]
    paths = {"PYTHONPATH": str(fetch(wheel)), "LD_LIBRARY_PATH": str(tmp_path)}
    assert missing_from("tensorrt_bindings", names, **paths) == ["Builder.no_such_name"]


def test_tensorrt_rtx_has_every_name():
    names = names_used()
    assert {"IExecutionContext.execute_async_v3", "ITimingCache.combine", "ParserError.node_name"} < set(
        names
    )
    assert missing_from("tensorrt_rtx", names) == []
