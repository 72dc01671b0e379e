"""Tensors whose size depends on the data, such as `x[mask]`, each beside a twin of a size that does not.

Both are traced. A write or a reduction reads the twin, and whichever is left unused drops out of the graph.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from pipeline.conversion.checkpoint.module import private_api

_UNREPEATABLE = ("rand", "empty", "dropout", "bernoulli", "normal", "multinomial", "poisson", "gumbel")
_PLAIN = (type(None), type(...), bool, int, float, str, torch.dtype)


class ValueNumbers:
    """Tensors have one number if they were computed alike, as the two masks of `y[y < 0] = -y[y < 0]` are."""

    def __init__(self) -> None:
        self._fresh = count()
        self._of_call: dict[Hashable, int] = {}
        self._of_tensor: dict[tuple[int, int], tuple[int, Tensor]] = {}  # holding a tensor keeps its id

    def of(self, tensor: Tensor) -> int:
        return self._of_tensor.setdefault(_state(tensor), (next(self._fresh), tensor))[0]

    def note(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "")
        if isinstance(result, Tensor) and not any(word in name for word in _UNREPEATABLE):
            call = (func, self._key(args), self._key(list(kwargs.items())))
            number = self._of_call.setdefault(call, next(self._fresh))
            self._of_tensor.setdefault(_state(result), (number, result))

    def _key(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return self.of(value)
        if isinstance(value, slice):
            return slice, self._key((value.start, value.stop, value.step))
        if isinstance(value, list | tuple):
            return type(value), *map(self._key, value)
        return repr(value) if isinstance(value, _PLAIN) else next(self._fresh)


@dataclass(frozen=True)
class Twin:
    """`whole` has every row along `axis`, and the tensor itself those for which `chosen` is true."""

    whole: Tensor
    axis: int
    chosen: Tensor
    choice: Hashable  # equal for twins that choose the same rows
    length: Tensor | None = None  # how many rows, if they are the first ones

    def filled(self, value: Any) -> Tensor:
        """With `value` in the other rows."""
        chosen = self.chosen[(..., *[None] * (self.whole.ndim - self.axis - 1))]
        if self.whole.dtype is torch.bool:
            return self.whole | ~chosen if value else self.whole & chosen
        return torch.where(chosen, self.whole, value)


class Selections:
    def __init__(self) -> None:
        self.numbers = ValueNumbers()
        self._twins: dict[tuple[int, int], tuple[Twin, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._twins)

    def twin(self, tensor: Any) -> Twin | None:
        found = self._twins.get(_state(tensor)) if isinstance(tensor, Tensor) else None
        return found[0] if found else None

    def add(self, tensor: Tensor, twin: Twin) -> Tensor:
        self._twins[_state(tensor)] = twin, tensor
        return tensor

    def prefix(self, whole: Tensor, axis: int, length: Tensor) -> Tensor:
        """The first `length` rows along `axis`, of which there is at least one."""
        size: Any = length.item()
        private_api.assume(size >= 1)
        private_api.assume(size <= whole.shape[axis])
        chosen = torch.arange(whole.shape[axis]) < length
        twin = Twin(whole, axis, chosen, self.numbers.of(length), length)
        return self.add(whole.narrow(axis, 0, size).clone(), twin)


def _state(tensor: Tensor) -> tuple[int, int]:
    """What is known of a tensor lapses when it is written to, also through a view."""
    return id(tensor), private_api.writes_to(tensor)
