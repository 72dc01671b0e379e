"""Putting the stand-ins in place while a model is traced. Its reference never sees them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.graph.export.stand_ins import bags, functions, pooling
from pipeline.conversion.graph.export.stand_ins.masking import masks
from pipeline.conversion.graph.export.stand_ins.masking.selections import Selections
from pipeline.conversion.graph.export.stand_ins.packed import packed_sequences
from pipeline.conversion.graph.export.stand_ins.recurrent import dynamic_lengths

# Each takes the arguments of the function that it stands in for, and may return NotImplemented.
_STAND_INS: dict[Any, Callable[..., Any]] = {
    **bags.STAND_INS,
    **functions.STAND_INS,
    **masks.STAND_INS,
    **pooling.STAND_INS,
}


class _StandIns(TorchFunctionMode):
    def __init__(self, selections: Selections) -> None:
        super().__init__()
        self._selections = selections

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # in a branch of torch.cond
            return func(*args, **kwargs)
        result = masks.stand_in(self._selections, func, args, kwargs)
        if result is NotImplemented and func in _STAND_INS and _takes(_STAND_INS[func], args, kwargs):
            result = _STAND_INS[func](*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            self._selections.numbers.note(func, args, kwargs, result)
        return result


def _takes(stand_in: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """PyTorch has other spellings, such as `axis` and `out`. Those calls are left to the exporter."""
    try:
        inspect.signature(stand_in).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


@contextmanager
def standing_in(network: nn.Module) -> Iterator[None]:
    modes = ExitStack()

    # They are entered within the trace, so that they come before the exporter's own.
    def enter(*_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():  # the exporter's second try does without
            selections = Selections()
            modes.enter_context(packed_sequences(selections))
            modes.enter_context(_StandIns(selections))

    def leave(*_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            modes.close()

    with (
        modes,
        network.register_forward_pre_hook(enter),
        network.register_forward_hook(leave, always_call=True),
        mock.patch(private_api.CAUSAL_MASK_DETECTOR, _is_said_to_be_causal),
        dynamic_lengths(),
    ):
        yield


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """A causal mask that is not recognised is applied like any other, with the same result."""
    return is_causal is True
