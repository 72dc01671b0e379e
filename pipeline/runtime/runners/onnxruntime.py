"""ONNX Runtime on the CPU: a backend of its own, and how every other stage runs a graph."""

import os
from pathlib import Path

import numpy as np

from pipeline.core.errors import ModelError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.variants import BuiltFor
from pipeline.runtime.graph.fields import output_names
from pipeline.runtime.runners.array_cache import ArrayCache
from pipeline.runtime.runners.protocol import Arrays, Cache, past_of
from pipeline.runtime.runners.shared_cache import SHARES_BUFFER, SharedCache

# Read once, as the library loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_FATAL_ONLY = 4  # every error also arrives as an exception
# These drop a ReLU or Clip before a QuantizeLinear, even one to fp8, which then keeps the negative values.
_LEFT_TO_QUANTIZE = {"ReluQuantRewrite", "ClipQuantRewrite"}


class Session:
    """A loaded graph. `model` is an ONNX file, a folder that holds `model.onnx`, or a serialized model.

    With `optimize=False` the nodes run as they are written: no fusions, and Q/DQ in float arithmetic.
    With `quantized_kernels=False` Q/DQ stays in float arithmetic, and the rest is optimized.
    With `arena=False` it holds no working memory between calls, which suits many sessions open at once.
    `stepwise=True` suits a graph with a cache, whose calls are hundreds of short nodes at ever new sizes.
    """

    runs_on = f"onnxruntime {onnxruntime.__version__} on CPU"

    def __init__(
        self,
        model: Path | bytes,
        threads: int = 1,
        optimize: bool = True,
        arena: bool = True,
        quantized_kernels: bool = True,
        stepwise: bool = False,
    ) -> None:
        if isinstance(model, Path) and model.is_dir():
            model = model / GRAPH_FILE
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads  # it ignores OMP_NUM_THREADS
        options.log_severity_level = _FATAL_ONLY
        # Machines are shared, so threads spin only within a step, where waking one takes as long as a node.
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(stepwise)))
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_cpu_mem_arena = arena
        options.enable_mem_pattern = arena and not stepwise  # it plans for each new size, and keeps the plan
        if not quantized_kernels:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            options.add_session_config_entry("session.disable_double_qdq_remover", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Otherwise it widens every narrow weight before the first layer runs, and keeps them all.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = False
        onnxruntime.disable_telemetry_events()
        try:
            self._session = onnxruntime.InferenceSession(
                model,
                options,
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
                disabled_optimizers=set() if quantized_kernels else _LEFT_TO_QUANTIZE,
            )
        except Exception as error:  # its exceptions have no base class of their own
            raise ModelError(f"ONNX Runtime cannot load the graph: {error}") from error
        self.input_names = [value.name for value in self._session.get_inputs()]
        self.output_names = [value.name for value in self._session.get_outputs()]
        self.output_shapes = {value.name: value.shape for value in self._session.get_outputs()}

    def __call__(self, inputs: Arrays) -> Arrays:
        """The outputs in graph order. Inputs that the graph does not take are ignored."""
        feed = {name: np.asarray(inputs[name]) for name in self.input_names if name in inputs}
        try:
            outputs = self._session.run(self.output_names, feed)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise ModelError(f"ONNX Runtime cannot run the graph on {shapes}: {error}") from error
        return dict(zip(self.output_names, outputs, strict=True))

    def new_cache(self, capacity: int) -> Cache:
        """Arrays go in and out without a copy, so they serve a graph that appends to its past by itself."""
        shares = SHARES_BUFFER in self._session.get_modelmeta().custom_metadata_map
        return SharedCache(self._session, capacity) if shares else ArrayCache()

    def close(self) -> None:
        self._session = None


class OnnxRuntime:
    """The backend whose artifact is the graph itself."""

    def probe(self) -> BuiltFor:
        return {"version": onnxruntime.__version__}

    def load_refusal(self, built_for: BuiltFor) -> str | None:
        return None

    def open(self, folder: Path, threads: int = 1) -> Session:
        return Session(folder, threads, stepwise=_has_cache(folder))


def _has_cache(folder: Path) -> bool:
    try:
        return any(map(past_of, output_names(folder / GRAPH_FILE)))
    except (OSError, ValueError):  # ONNX Runtime has the say on whether it loads
        return False
