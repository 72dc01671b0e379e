"""Ways in which transformers' code reads a size, and which would fix it at the size that is traced."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn


@contextmanager
def open_sizes(network: nn.Module) -> Iterator[None]:
    """Python makes a plain int of what `len` returns, so that name itself is replaced where it is used."""
    owners = {cls.__module__ for layer in network.modules() for cls in type(layer).__mro__}
    files = [sys.modules[name] for name in owners if name.startswith("transformers.models.")]
    as_tensor, linspace = torch.as_tensor, torch.linspace

    def from_sizes(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        return (torch.tensor if _has_open_size(data) and not args else as_tensor)(data, *args, **kwargs)

    def evenly_spaced(start: Any, end: Any, steps: Any, **kwargs: Any) -> torch.Tensor:
        if not _has_open_size(steps):
            return linspace(start, end, steps, **kwargs)
        places = torch.arange(steps).float()
        values = places * (end - start) / places.amax(0).clamp(min=1) + start
        return values.to(kwargs.get("dtype") or values.dtype)

    with ExitStack() as patches:
        for file in files:
            patches.enter_context(mock.patch.object(file, "len", _length, create=True))
        if files:
            patches.enter_context(mock.patch.multiple(torch, as_tensor=from_sizes, linspace=evenly_spaced))
        yield


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) else len(value)


def _has_open_size(data: Any) -> bool:
    return (
        any(map(_has_open_size, data)) if isinstance(data, list | tuple) else isinstance(data, torch.SymInt)
    )
