"""Stock functions that the exporter has no form for, or a wrong one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_MOST_ROWS_BY_DIFFERENCES = 25  # beyond which PyTorch's cdist multiplies matrices
_BITS_OF_A_SIZE = 31


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    is_long = any(isinstance(x.shape[-2], int) and x.shape[-2] > _MOST_ROWS_BY_DIFFERENCES for x in (x1, x2))
    if p == 2 and is_long and not compute_mode.startswith("donot"):
        squares = (x1 * x1).sum(-1)[..., None] + (x2 * x2).sum(-1)[..., None, :]
        return (squares - 2 * x1 @ x2.mT).clamp(min=0).sqrt()
    return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)


def _kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    parts = (part.narrow(dim, k - 1, 1) for part in input.sort(dim))
    return torch.return_types.kthvalue([part if keepdim else part.squeeze(dim) for part in parts])


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(input.flatten(), 0).values
    values, indices = _kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim)
    if input.is_floating_point():
        values = torch.where(input.isnan().any(dim, keepdim), torch.nan, values)
    return torch.return_types.median((values, indices))


def _extreme(name: str, input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    if not input.ndim or dim not in (None, (), []):
        return NotImplemented
    return getattr(input, name)(list(range(input.ndim)), keepdim)


def _running_extreme(name: str, input: Tensor, dim: int) -> Any:
    """Each round doubles how far back a place has looked. The later of two equals wins."""
    size, dim = input.shape[dim], dim % input.ndim
    places = torch.arange(size)
    indices = places[(..., *[None] * (input.ndim - dim - 1))].expand_as(input)
    for bit in range((size - 1).bit_length() if isinstance(size, int) else _BITS_OF_A_SIZE):
        back = (places - 2**bit).clamp(min=0)
        earlier = input.index_select(dim, back)
        wins = earlier > input if name == "cummax" else earlier < input
        input = torch.where(wins, earlier, input)
        indices = torch.where(wins, indices.index_select(dim, back), indices)
    return getattr(torch.return_types, name)((input, indices))


def _cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if dtype or not input.is_floating_point():
        return NotImplemented
    signs = 1 - 2 * ((input < 0).int().cumsum(dim, dtype=torch.int32) % 2)
    sizes = torch.where(input == 0, 1.0, input.abs()).log().cumsum(dim).exp()
    return torch.where((input == 0).int().cumsum(dim, dtype=torch.int32) > 0, 0.0, signs * sizes)


def _searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,  # counting needs no order
) -> Tensor:
    edges = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence[..., None, :]
    values = input[..., None] if isinstance(input, Tensor) else input
    is_before = edges <= values if right or side == "right" else edges < values
    return is_before.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if not (isinstance(elements, Tensor) and isinstance(test_elements, Tensor)):
        return NotImplemented
    matches = (elements[..., None] == test_elements.flatten()).sum(-1)
    return matches == 0 if invert else matches > 0


def _hypot(input: Tensor, other: Tensor) -> Tensor:
    return (input * input + other * other).sqrt()


def _rrelu(input: Tensor, lower: float, upper: float, training: bool, inplace: bool) -> Tensor:
    return NotImplemented if training else functional.leaky_relu(input, (lower + upper) / 2, inplace)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The exporter ignores `divisor_override`."""
    if divisor_override is None:
        return NotImplemented
    kernel, strides, pads = (
        [one] * rank if isinstance(one, int) else list(one) * (rank // len(one))
        for one in (kernel_size, stride or kernel_size, padding)
    )
    pool = getattr(functional, f"avg_pool{rank}d")
    # With these zeros every window is whole, so that its mean tells its sum.
    sides = [(pad, pad + (step - 1) * ceil_mode) for pad, step in zip(pads, strides, strict=True)]
    means = pool(functional.pad(input, [one for side in reversed(sides) for one in side]), kernel, strides)
    if ceil_mode:
        for axis, pad, step in zip(range(-rank, 0), pads, strides, strict=True):  # none starts past the end
            starts = torch.sym_min(means.shape[axis], (input.shape[axis] + pad + step - 1) // step)
            means = means.index_select(axis, torch.arange(starts))
    return means * (math.prod(kernel) / divisor_override)


_ALSO_METHODS: dict[str, Callable[..., Any]] = {
    "amax": partial(_extreme, "amax"),
    "amin": partial(_extreme, "amin"),
    "cummax": partial(_running_extreme, "cummax"),
    "cummin": partial(_running_extreme, "cummin"),
    "cumprod": _cumprod,
    "hypot": _hypot,
    "kthvalue": _kthvalue,
    "median": _median,
}
STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.cdist: _cdist,
    torch.isin: _isin,
    torch.searchsorted: _searchsorted,
    functional.rrelu: _rrelu,
    functional.avg_pool2d: partial(_avg_pool, 2),
    functional.avg_pool3d: partial(_avg_pool, 3),
    **{getattr(owner, name): one for owner in (torch, Tensor) for name, one in _ALSO_METHODS.items()},
}
