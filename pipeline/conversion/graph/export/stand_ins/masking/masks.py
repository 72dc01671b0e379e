"""Reading and writing through a boolean mask, as Where. The exporter's NonZero is not in TensorRT-RTX."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pipeline.conversion.graph.export.stand_ins.masking import twins
from pipeline.conversion.graph.export.stand_ins.masking.selections import Selections, Twin


class _Masking(NamedTuple):
    """An index that has one mask: the same index with whole axes in its place, and the first of those."""

    mask: Tensor
    basic: tuple[Any, ...]
    axis: int

    def view(self, x: Tensor) -> Tensor:
        """The exporter would scatter a write to a view, even to one of the whole."""
        slices = [part for part in self.basic if part is not ...]
        is_whole = all(type(one) is slice and one.start is one.stop is one.step is None for one in slices)
        return x if is_whole else x[self.basic]


def stand_in(selections: Selections, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name in ("__getitem__", "__setitem__") and (masking := _masking(*args[:2])):
        if name == "__setitem__":
            return _write(selections, args[0], masking, args[2])
        return _read(selections, args[0], masking, func(*args))
    if name == "masked_select" and not kwargs:
        x, mask = torch.broadcast_tensors(*args)
        return _read(selections, x, _Masking(mask, (...,), 0), x[mask])
    return twins.follow(selections, func, args, kwargs) if selections else NotImplemented


def _masking(x: Tensor, index: Any) -> _Masking | None:
    parts = index if isinstance(index, tuple) else (index,)
    others = [n for n, p in enumerate(parts) if not (p is None or p is ... or type(p) in (int, slice))]
    if len(others) != 1:
        return None
    before, mask, after = parts[: others[0]], parts[others[0]], parts[others[0] + 1 :]
    if not (isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.ndim):
        return None
    if has_free_unbacked_symbols(x) or has_free_unbacked_symbols(mask):
        return None
    skipped = x.ndim - mask.ndim - sum(type(part) in (int, slice) for part in (*before, *after))
    axis = sum(skipped if part is ... else type(part) is not int for part in before)
    return _Masking(mask, (*before, *[slice(None)] * mask.ndim, *after), axis)


def _read(selections: Selections, x: Tensor, masking: _Masking, selected: Tensor) -> Tensor:
    mask, _, axis = masking
    whole = masking.view(x).flatten(axis, axis + mask.ndim - 1).clone()
    return selections.add(selected, Twin(whole, axis, mask.flatten().clone(), selections.numbers.of(mask)))


def _write(selections: Selections, x: Tensor, masking: _Masking, value: Any) -> Any:
    mask, _, axis = masking
    target = masking.view(x)
    behind = target.ndim - axis - mask.ndim
    twin = selections.twin(value)
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=x.dtype)
    elif twin and twin.choice == selections.numbers.of(mask) and value.ndim - twin.axis - 1 == behind:
        value = twin.whole.unflatten(twin.axis, mask.shape)
    elif value.ndim > behind:
        value = _spread(value, value.ndim - behind - 1, mask)
    chosen, value = mask[(..., *[None] * behind)], value.to(x.dtype)
    is_bool = x.dtype is torch.bool  # for which ONNX Runtime has no Where
    target.copy_((chosen & value) | (~chosen & target) if is_bool else torch.where(chosen, value, target))
    return None


def _spread(rows: Tensor, axis: int, mask: Tensor) -> Tensor:
    """The nth row at the mask's nth true place. A single row goes to every place."""
    size = rows.shape[axis]
    if isinstance(size, int) and size == 1:
        return rows.unflatten(axis, [1] * mask.ndim)
    # A spare row comes first, for the places before the first true one, and in case there are no rows.
    spare = torch.zeros(*rows.shape[:axis], 1, *rows.shape[axis + 1 :], dtype=rows.dtype)
    places = mask.flatten().int().cumsum(0, dtype=torch.int32).clamp(max=size)
    return torch.cat([spare, rows], axis).index_select(axis, places).unflatten(axis, mask.shape)


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return torch.where(mask, _spread(source.flatten(), 0, mask), input) if mask.ndim else NotImplemented


def _masked_scatter_in_place(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return input.copy_(_masked_scatter(input, mask, source)) if input.ndim else NotImplemented


STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.masked_scatter: _masked_scatter,
    Tensor.masked_scatter: _masked_scatter,
    Tensor.masked_scatter_: _masked_scatter_in_place,
}
