"""Finding the call of PyTorch's at which the exporter's graph first computes something else.

The graph's tensors have no names in common with the model's, so they are matched by their values. The call
to blame is one whose inputs the graph has, and whose result it has nowhere.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.outputs import leaves
from pipeline.conversion.checkpoint.module.user_errors import Line
from pipeline.conversion.graph.export.failures import AROUND, Site, running_lines
from pipeline.conversion.graph.queries import constant
from pipeline.core.batches import Arrays, Run
from pipeline.core.errors import ModelError
from pipeline.runtime.graph.storage import load_graph
from pipeline.runtime.runners.emulation import session_as_written

EXPORTERS_FAULT = f"The fault is the export's, not the model's. Try one size for each of the `dims`. {AROUND}"

_MAX_RELATIVE_ERROR = 1e-3  # far above fp32's noise
_VALUES_KEPT = 1 << 16  # of each tensor


@dataclass(eq=False)
class Call:
    function: str
    site: Site
    sources: list["Call"]  # those that made its inputs
    size: int
    values: np.ndarray


def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    finite = np.isfinite(expected)
    actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    return bool(np.linalg.norm(actual - expected) <= _MAX_RELATIVE_ERROR * np.linalg.norm(expected) + 1e-6)


def first_difference(model: ir.Model, network: Network, inputs: Arrays, scratch: Path) -> str | None:
    """A sentence, or None if the outputs agree. It makes every tensor of `model` an output."""
    expected, recorder = _record(network, inputs)
    declared = list(model.graph.outputs)
    inner = (value for node in model.graph for value in node.outputs if value.name and value.uses())
    model.graph.outputs.extend([v for v in inner if isinstance(v.type, ir.TensorType) and v not in declared])
    try:
        tensors = session_as_written(model, scratch, torch.get_num_threads())(inputs)
    except ModelError as error:
        return f"The graph cannot be run: {error.cause.rstrip('.')}."
    wrong = [name for name, array in expected.items() if not is_close(tensors[name], array)]
    if not wrong:
        return None
    by_size = defaultdict(list)
    constants = [np.asarray(constant(value)) for value in model.graph.initializers.values()]
    for array in (*inputs.values(), *tensors.values(), *constants):
        by_size[array.size].append(array)

    def is_missing(call: Call) -> bool:
        return not any(is_close(_sample(array), call.values) for array in by_size[call.size])

    if (call := recorder.outputs.get(wrong[0])) is None:
        return f"It differs in the output {wrong[0]}."
    while earlier := next(filter(is_missing, call.sources), None):
        call = earlier
    return f"It first differs at `{call.function}`{call.site}."


def explain_batches(graph: Path, network: Network, batches: Iterable[Arrays], scratch: Path) -> str:
    """Where the saved graph goes wrong on the first batch that it gets wrong, and a remedy."""
    session = session_as_written(load_graph(graph), scratch / "plain", torch.get_num_threads())
    for inputs in batches:
        if agrees(session, inputs, expected := network.run(inputs)):
            continue
        if not agrees(network.run, inputs, expected):
            return "The model itself gives other outputs each time. Turn off what it draws at random."
        if found := first_difference(load_graph(graph), network, inputs, scratch):
            return f"{found} {EXPORTERS_FAULT}"
    return ""


def agrees(run: Run, inputs: Arrays, expected: Arrays) -> bool:
    try:
        actual = run(inputs)
    except ModelError:
        return False
    return all(name in actual and is_close(actual[name], array) for name, array in expected.items())


def lines_run(network: Network, inputs: Arrays) -> list[Line]:
    """The line of each call on tensors, in order. Two runs that took other branches differ in these."""
    return _record(network, inputs)[1].lines


def _sample(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)[:: array.size // _VALUES_KEPT | 1].astype(np.float32)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.modules = [""]
        self.lines: list[Line] = []
        self.outputs: dict[str, Call | None] = {}
        self._made = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        given = [tensor for _, tensor in leaves((args, kwargs), torch.Tensor)]
        sources = [self._made[tensor] for tensor in given if tensor in self._made]
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", str(func))
        site = Site(running_lines(), self.modules[-1])
        self.lines += site.lines[-1:]
        for _, tensor in leaves(args[0] if name == "__setitem__" else result, torch.Tensor):
            is_plain = tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_quantized)
            if is_plain and not tensor.is_meta:
                values = _sample(tensor.detach().float().numpy())
                self._made[tensor] = Call(name.strip("_"), site, sources, tensor.numel(), values)
        return result

    def note_outputs(self, _network: Any, _inputs: Any, outputs: Mapping[str, torch.Tensor]) -> None:
        self.outputs = {name: self._made.get(tensor) for name, tensor in outputs.items()}


def _record(network: Network, inputs: Arrays) -> tuple[Arrays, _Recorder]:
    recorder = _Recorder()

    def leave(*_: Any) -> None:
        recorder.modules.pop()

    with ExitStack() as hooks:
        for path, module in network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                own = network.users_path(path)
                enter = module.register_forward_pre_hook(lambda *_, own=own: recorder.modules.append(own))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(leave))
        hooks.enter_context(network.register_forward_hook(recorder.note_outputs))
        with recorder:
            return network.run(inputs), recorder
