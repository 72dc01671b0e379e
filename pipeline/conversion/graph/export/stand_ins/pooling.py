"""Adaptive pooling and resizing, one axis at a time. The exporter is right only for sizes that divide."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _wanted(x: Tensor, output_size: Any, rank: int) -> dict[int, Any]:
    """The size of each axis that is pooled, the last axis first."""
    sizes = list(output_size) if isinstance(output_size, list | tuple) else [output_size]
    sizes = sizes * rank if len(sizes) == 1 else sizes
    return {x.ndim - 1 - n: size for n, size in enumerate(reversed(sizes)) if size is not None}


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _kernel(x: Tensor, wanted: dict[int, Any], rank: int) -> list[int] | None:
    """That of the plain pooling which does the same, if there is one."""
    pairs = [(x.shape[axis], wanted[axis]) if axis in wanted else (1, 1) for axis in range(x.ndim)[-rank:]]
    divide = all(isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in pairs)
    return [old // new for old, new in pairs] if divide else None


def _windows(x: Tensor, axis: int, size: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with its axis as [size, widest], which of those are within their window, and each window's width.

    A narrower window repeats its last value.
    """
    old = x.shape[axis]
    edges = torch.arange(size)[:, None] * old
    starts = edges.div(size, rounding_mode="trunc")
    ends = (edges + (old + size - 1)).div(size, rounding_mode="trunc")
    places = starts + torch.arange((old + size - 1) // size + 1)
    behind = (..., *[None] * (x.ndim - axis - 1))
    windows = x[(*[slice(None)] * axis, torch.minimum(places, ends - 1))]
    return windows, (places < ends)[behind], (ends - starts)[:, 0][behind]


def _average(rank: int, input: Tensor, output_size: Any) -> Tensor:
    wanted = _wanted(input, output_size, rank)
    if len(wanted) == rank and all(map(_is_one, wanted.values())):
        return input.mean(list(range(-1, -rank - 1, -1)), keepdim=True)
    if kernel := _kernel(input, wanted, rank):
        return getattr(functional, f"avg_pool{rank}d")(input, kernel, kernel)
    for axis, size in wanted.items():
        if _is_one(size):
            input = input.mean(axis, keepdim=True)
        else:
            windows, is_within, widths = _windows(input, axis, size)
            input = torch.where(is_within, windows, 0.0).sum(axis + 1) / widths.to(input.dtype)
    return input


def _maximum(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    if return_indices:
        return _maximum_with_indices(rank, input, output_size)
    wanted = _wanted(input, output_size, rank)
    if not all(map(_is_one, wanted.values())) and (kernel := _kernel(input, wanted, rank)):
        return getattr(functional, f"max_pool{rank}d")(input, kernel, kernel)
    for axis, size in wanted.items():
        input = input.amax(axis, True) if _is_one(size) else _windows(input, axis, size)[0].amax(axis + 1)
    return input


def _maximum_with_indices(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = True
) -> tuple[Tensor, Tensor]:
    plane = input.shape[-rank:]
    indices = torch.arange(input.flatten(-rank).shape[-1]).view(plane).expand_as(input)
    for axis, size in _wanted(input, output_size, rank).items():
        input, best = _windows(input, axis, size)[0].max(axis + 1)
        indices = (
            _windows(indices, axis, size)[0].gather(axis + 1, best.unsqueeze(axis + 1)).squeeze(axis + 1)
        )
    return input, indices


def _antialiased(input: Tensor, scale_factor: Any, mode: str, **how: Any) -> Tensor:
    """With antialiasing, the exporter takes the ratio of the rounded sizes in place of `scale_factor`."""
    is_by_factor = scale_factor and not (how.get("align_corners") or how.get("recompute_scale_factor"))
    if not (is_by_factor and how.get("antialias") and input.is_floating_point()):
        return NotImplemented
    if mode not in ("bilinear", "bicubic"):
        return NotImplemented
    for factor in scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * 2:
        old = input.shape[-2]
        new = torch.sym_int(old * factor)
        apart = torch.arange(old)[:, None] + 0.5 - (torch.arange(new) + 0.5) / factor
        far = apart.abs() * min(factor, 1)
        weights = (1 - far).relu()
        if mode == "bicubic":
            outer = -0.5 * (far - 1) * (2 - far).relu() ** 2
            weights = torch.where(far < 1, (1.5 * far - 2.5) * far * far + 1, outer)
        same = (torch.arange(old)[:, None] == torch.arange(new)).float()
        weights = torch.where(torch.full((), old - new) == 0, same, weights / weights.sum(0))
        input = input.mT @ weights.to(input.dtype)
    return input


def _interpolate(input: Tensor, size: Any, scale_factor: Any, mode: str, **others: Any) -> Tensor:
    if mode != "area":
        return _antialiased(input, scale_factor, mode, **others)
    if size is None:
        factors = (
            scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * (input.ndim - 2)
        )
        size = [torch.sym_int(old * factor) for old, factor in zip(input.shape[2:], factors, strict=True)]
    return _average(input.ndim - 2, input, size)


STAND_INS: dict[Any, Callable[..., Any]] = {functional.interpolate: _interpolate} | {
    getattr(functional, name.format(rank)): partial(stand_in, rank)
    for rank in (1, 2, 3)
    for name, stand_in in {
        "adaptive_avg_pool{}d": _average,
        "adaptive_max_pool{}d": _maximum,
        "adaptive_max_pool{}d_with_indices": _maximum_with_indices,
    }.items()
}
