"""The answer at a text's last end token, read by position.

The model selects every end token with a mask, whose count no graph knows, and then keeps each row's last.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.conversion.checkpoint.module.end_tokens import end_token_read_by


@contextmanager
def last_end_tokens(network: nn.Module) -> Iterator[None]:
    """Only in such a model's head: its body may select with masks of its own."""
    with ExitStack() as hooks, ExitStack() as between:

        def begin(*_: Any) -> None:
            between.enter_context(_OnlyTheLast())

        for model in network.modules():
            if end_token_read_by(type(model), getattr(model, "config", None)) is not None:
                hooks.enter_context(model.base_model.register_forward_hook(begin))
                hooks.enter_context(model.register_forward_hook(lambda *_: between.close(), always_call=True))
        yield


class _OnlyTheLast(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping | None = None
    ) -> Any:
        if func is torch.unique_consecutive:  # of the rows' counts, which the model asserts to be equal
            return args[0][:1]
        if func is Tensor.__getitem__ and _is_mask_of_tokens(args[1]):
            states, mask = args[0], args[1][0]
            last = torch.where(mask, torch.arange(mask.shape[1]), 0).amax(1)
            return states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2])).squeeze(1)
        return func(*args, **(kwargs or {}))


def _is_mask_of_tokens(index: Any) -> bool:
    return isinstance(index, tuple) and isinstance(index[0], Tensor) and index[0].dtype == torch.bool
