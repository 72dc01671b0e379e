"""Building a module without drawing the random weights that a checkpoint is about to replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import init
from torch.overrides import TorchFunctionMode

_DRAWS = (torch.Tensor.normal_, torch.Tensor.uniform_, init.normal_, init.uniform_, init.kaiming_uniform_)


class _Zeros(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if func in _DRAWS and isinstance(tensor, torch.nn.Parameter):
            tensor.data.zero_()
            return tensor
        return func(*args, **kwargs)


def without_drawing_weights() -> TorchFunctionMode:
    """Only parameters are left at zero, since a checkpoint that lacks one is refused."""
    return _Zeros()
