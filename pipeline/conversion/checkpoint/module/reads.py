"""Watching which tensors a piece of code computes with."""

from typing import Any

import torch

from pipeline.conversion.checkpoint.module.outputs import leaves


class TensorReads(torch.overrides.TorchFunctionMode):
    """Within it, `ids` gathers the id of each tensor from which another is made."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | tuple):
            given = leaves((args, kwargs), torch.Tensor)
            self.ids.update(id(tensor) for _, tensor in given if tensor is not result)
        return result
