"""Watching which tensors a piece of code computes with."""

from typing import Any

import torch


class TensorReads(torch.overrides.TorchFunctionMode):
    """Within it, `ids` gathers the id of each tensor from which another is made."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | tuple):
            for given in (*args, *(kwargs or {}).values()):
                items = given if isinstance(given, list | tuple) else [given]
                self.ids.update(
                    id(item) for item in items if isinstance(item, torch.Tensor) and item is not result
                )
        return result
