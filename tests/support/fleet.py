"""Small zoos on disk, and ways to run them."""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

import pipeline
from pipeline.scheduler.execution import Execution, execute
from pipeline.scheduler.node_cache import NodeCache

COMMAND = [sys.executable, "-m", "pipeline"]
CPU = {"backend": "onnxruntime"}
NETS = """
import torch
from layers import activation

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(32, 32), torch.nn.Linear(32, 16)

    def forward(self, x):
        return self.head(activation(self.hidden(x)))
"""
# Data factories that misbehave. `held` says that it has begun, and waits to be let go.
TROUBLE = """
import ctypes, os, pathlib, time
import numpy as np

def samples():
    return ({"x": row} for row in np.random.default_rng(0).normal(size=(16, 32)).astype("float32"))

def held(gate):
    pathlib.Path(gate, f"started-{os.getpid()}").touch()
    while not pathlib.Path(gate, "open").exists():
        time.sleep(0.05)
    return samples()

def segfault():
    print("last words", os.environ["AWS_SECRET_ACCESS_KEY"])
    ctypes.string_at(0)

def hard_exit():
    os._exit(3)

def hang_in_native_code():
    while True:
        ctypes.PyDLL(None).pause()

def eat_memory():
    return [time.sleep(0.02) or np.ones(2**22) for _ in range(200)]

def kill_the_worker():
    os.kill(os.getppid(), 9)
    time.sleep(60)
"""


def rtx(gpu, **more):
    return {"backend": "tensorrt-rtx", "gpu": gpu, **more}


def weights(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Fleet:
    """A zoo under construction in `folder`. ONNX models are quick, as no worker has to import PyTorch."""

    def __init__(self, folder, **targets):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.out = self.folder / "out"
        self.zoo = {"output": str(self.out), "targets": targets or {"cpu": CPU}}
        self.models = {}
        (self.folder / "nets.py").write_text(NETS)
        (self.folder / "layers.py").write_text("from torch import relu as activation\n")
        (self.folder / "trouble.py").write_text(TROUBLE)
        np.savez(self.folder / "calibration.npz", x=weights(100, 64, 32))
        np.savez(self.folder / "validation.npz", x=weights(101, 32, 32))

    def onnx_model(self, name, seed=0, *, width=16, output="y", **keys):
        def rows(name, width):
            return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])]

        node = helper.make_node("MatMul", ["x", "w"], [output], name="layer")
        weight = numpy_helper.from_array(weights(seed, 32, width), "w")
        graph = helper.make_graph([node], "net", rows("x", 32), rows(output, width), [weight])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        onnx.save(model, self.folder / f"{name}.onnx")
        return self._add(name, source=f"{name}.onnx", **keys)

    def torch_model(self, name, seed=0, **keys):
        from safetensors.numpy import save_file

        shapes = {
            "hidden.weight": (32, 32),
            "hidden.bias": (32,),
            "head.weight": (16, 32),
            "head.bias": (16,),
        }
        save_file(
            {key: weights(seed, *shape) / 4 for key, shape in shapes.items()},
            self.folder / f"{name}.safetensors",
        )
        described = {"architecture": {"factory": "nets.py:Net"}, "inputs": {"x": {"shape": ["batch", 32]}}}
        return self._add(name, source=f"{name}.safetensors", **described, **keys)

    def troubled_model(self, name, factory, args=None, **keys):
        data = {"validation": {"factory": f"trouble.py:{factory}", "args": args or {}}}
        return self.onnx_model(name, data=data, **keys)

    def held_model(self, name, **keys):
        """A model whose `samples` stage waits at the gate that this returns."""
        gate = Gate(self.folder / f"gate-{name}")
        self.troubled_model(name, "held", {"gate": str(gate.folder)}, **keys)
        return gate

    def _add(self, name, **keys):
        data = {"calibration": "calibration.npz", "validation": "validation.npz"}
        self.models[name] = {
            "name": name,
            "dims": {"batch": {"min": 1, "opt": 4, "max": 8}},
            "data": data,
            **keys,
        }
        return self.models[name]

    def save(self, name="zoo.yaml"):
        (self.folder / name).write_text(
            json.dumps({**self.zoo, "models": list(self.models.values())}, indent=1)
        )
        return self.folder / name

    def run(self, **options):
        return pipeline.run(self.save(), **options)

    def plan(self):
        return pipeline.plan(self.save())

    def start(self, *flags, env=None):
        """`convert-fleet run` as a process of its own."""
        with (self.folder / "driver.log").open("ab") as log:
            command = [*COMMAND, "run", str(self.save()), *flags]
            return psutil.Popen(command, env={**os.environ, **(env or {})}, stdout=log, stderr=log)

    def current(self, variant):
        file = self.out / "models" / variant / "current.json"
        return json.loads(file.read_text()) if file.exists() else None


class Gate:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def waiting(self, count=1):
        """The stage's process, once the stage has begun for the `count`th time."""
        wait_until(lambda: len(list(self.folder.glob("started-*"))) >= count)
        newest = max(self.folder.glob("started-*"), key=lambda file: file.stat().st_mtime_ns)
        return psutil.Process(int(newest.name.removeprefix("started-")))

    def open(self):
        (self.folder / "open").touch()


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def statuses(report):
    return {str(row.variant): row.status for row in report.variants}


def ran(report):
    """How often each stage ran."""
    return Counter(row.stage for row in report.stages if row.outcome == "ran")


class InProcess:
    """Takes the place of `RayExecutor` where a test is about what runs and not where. Stages are real."""

    gpu_seconds_held = 0.0
    processors = 1
    has_gpu = False
    is_cluster = False

    def __init__(self, folder):
        self.folder = folder
        self.before = lambda job: None

    def __call__(self, cache, *_):
        self.cache = cache
        return self

    async def start(self):
        pass

    async def execute(self, job, on_start):
        self.before(job)
        # A new node for every stage: all that stages share is the store.
        return Execution(execute(job.stage, job.key, self.cache, NodeCache(self.folder, 0), 1))

    async def has(self, pin):
        return self.has_gpu

    def close(self):
        pass
