"""Stands in for a physical GPU in every Python process that has this folder on its PYTHONPATH.

With `STAND_IN_GPU="NVIDIA L4:89"` (a name and a compute capability) it replaces two functions, as their
modules are imported: the device probe reports that card, and an engine is run by running the graph beside it
on ONNX Runtime. Parsing and building stay real.
"""

import os
import sys
from importlib.machinery import PathFinder

VARIABLE = "STAND_IN_GPU"


def probe_device():
    from pipeline.core import hardware

    name, _, compute_capability = os.environ[VARIABLE].rpartition(":")
    return hardware.Device(f"{name} (stand-in)", int(compute_capability))


def load_engine(trt, plan, runs_on):
    from pipeline.runtime.runners.onnxruntime import Session

    assert plan.stat().st_size, "there is no engine to stand in for"
    session = Session(plan.parent)
    session.runs_on = runs_on
    return session


SEAMS = {"pipeline.core.hardware": probe_device, "pipeline.runtime.runners.tensorrt.engine": load_engine}


class ReplaceOnImport:
    def find_spec(self, name, path=None, target=None):
        if name not in SEAMS or not os.environ.get(VARIABLE):
            return None
        spec = PathFinder.find_spec(name, path)
        execute, stand_in = spec.loader.exec_module, SEAMS[name]

        def execute_and_replace(module):
            execute(module)
            assert hasattr(module, stand_in.__name__), f"{name} no longer has {stand_in.__name__}"
            setattr(module, stand_in.__name__, stand_in)

        spec.loader.exec_module = execute_and_replace
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, ReplaceOnImport())
