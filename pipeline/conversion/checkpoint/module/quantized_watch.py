"""Watching a quantized module run, to refuse what the TorchScript exporter would silently get wrong."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.outputs import leaves
from pipeline.conversion.checkpoint.module.user_errors import is_users, place
from pipeline.conversion.graph.passes.quantized.encoding import USE_FLOAT_MODEL
from pipeline.core.errors import ModelError

_TO_PYTHON = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose"}
)


def refuse_untraceable(network: Network, example: tuple[Tensor, ...]) -> None:
    """Fail if Python reads a value that was computed from the inputs, or a tensor is not of 8 bits."""
    # Any other failure of the model is reported in the user's terms by this first run.
    network.run({name: tensor.numpy() for name, tensor in zip(network.input_names, example, strict=True)})
    with torch.no_grad(), _Watch(network, example):
        network(*example)


def wrong_type(layer: str, dtype: torch.dtype) -> ModelError:
    cause = f"The layer {layer} is quantized to {dtype}, and only quint8 and qint8 are converted"
    return ModelError(cause, USE_FLOAT_MODEL)


class _Watch(TorchFunctionMode):
    def __init__(self, network: Network, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._from_inputs = {id(tensor): tensor for tensor in inputs}
        self._layers = {
            id(layer): network.users_path(name) or type(layer).__name__
            for name, layer in network.named_modules()
        }

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not any(id(argument) in self._from_inputs for _, argument in leaves((args, kwargs), Tensor)):
            return result
        if getattr(function, "__name__", "") in _TO_PYTHON:
            caller = inspect.stack(0)[1]
            raise ModelError(
                f"The model's control flow depends on its data, at {place(caller.filename, caller.lineno)}",
                "A graph cannot follow a Python branch on a tensor's value: use torch.where."
                if is_users(caller.filename)
                else f"A graph cannot follow that. {USE_FLOAT_MODEL}",
            )
        for _, tensor in leaves(result, Tensor):
            if tensor.is_quantized and tensor.dtype not in (torch.quint8, torch.qint8):
                raise wrong_type(self._running_layer(), tensor.dtype)
            self._from_inputs[id(tensor)] = tensor
        return result

    def _running_layer(self) -> str:
        owners = (id(caller.frame.f_locals.get("self")) for caller in inspect.stack(0))
        return next(self._layers[owner] for owner in owners if owner in self._layers)
