"""The TorchScript tracer, which quantized modules need, follows one branch of a model without a word."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pipeline.errors import ModelError
from pipeline.models.user_errors import place

_TO_PYTHON = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose"}
)


def refuse_untraceable(module: nn.Module, example: tuple[Tensor, ...]) -> None:
    """Run the module once, and fail if Python reads a value that was computed from its inputs."""
    with torch.no_grad(), _Watch(example):
        module(*example)


class _Watch(TorchFunctionMode):
    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._from_inputs = {id(tensor): tensor for tensor in inputs}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(id(argument) in self._from_inputs for argument in tree_leaves((args, kwargs))):
            if getattr(function, "__name__", "") in _TO_PYTHON:
                caller = traceback.extract_stack(limit=2)[0]
                at = place(caller.filename, caller.lineno)
                raise ModelError(
                    f"The model's control flow depends on its data, at {at}",
                    "A graph cannot follow a Python branch on a tensor's value: use torch.where.",
                )
            self._from_inputs |= {id(leaf): leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
        return result
