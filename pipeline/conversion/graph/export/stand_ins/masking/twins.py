"""What a function does to a selection's twin. After any other function, the selection has none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.conversion.graph.export.stand_ins.masking.selections import Selections, Twin

_ANY_VALUE = {
    "abs", "add", "and", "bool", "ceil", "clamp", "clamp_max", "clamp_min", "clip", "clone", "contiguous",
    "cos", "cpu", "detach", "dropout", "elu", "eq", "erf", "float", "floor", "full_like", "ge", "gelu", "gt",
    "hardswish", "hardtanh", "iand", "int", "invert", "ior", "le", "leaky_relu", "long", "lt", "masked_fill",
    "maximum", "minimum", "mish", "mul", "ne", "neg", "ones_like", "or", "relu", "round", "rsub", "selu",
    "sigmoid", "sign", "silu", "sin", "softplus", "square", "sub", "tanh", "to", "where", "zeros_like",
}  # fmt: skip
# The rows that are left out may hold just what these cannot take, so they get ones.
_SOME_VALUES = {
    "div", "exp", "expm1", "floor_divide", "floordiv", "ipow", "log", "log10", "log1p", "log2", "mod", "pow",
    "rdiv", "reciprocal", "remainder", "rpow", "rsqrt", "sqrt", "truediv",
}  # fmt: skip
_ON_THE_LAST_AXIS = {"layer_norm", "linear", "matmul"}
_REDUCTIONS = {"all", "amax", "amin", "any", "logsumexp", "max", "mean", "min", "norm", "std", "sum", "var"}
_ALONG_AN_AXIS = {"log_softmax", "softmax"}

_Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class _Call:
    selections: Selections
    func: Any
    args: _Arguments
    kwargs: Mapping[str, Any]
    twin: Twin  # of the first selection among the arguments

    def on_twins(self, filling: float | None = None) -> Any:
        def swapped(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(swapped, value))
            if (twin := self.selections.twin(value)) is None:
                return value
            return twin.whole.clone() if filling is None else twin.filled(filling)

        return self.func(*swapped(self.args), **{key: swapped(value) for key, value in self.kwargs.items()})

    def beside(self, whole: Any, axis: int) -> Any:
        """The call's own result, which has `whole` for its twin."""
        result = self.func(*self.args, **self.kwargs)
        for one, its in zip(_tensors(result), _tensors(whole), strict=True):
            self.selections.add(one, replace(self.twin, whole=its, axis=axis))
        return result

    def axes(self) -> list[int]:
        given = self.args[1] if len(self.args) > 1 else self.kwargs.get("dim", self.kwargs.get("axis"))
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        return [axis % self.twin.whole.ndim for axis in listed]


def follow(selections: Selections, func: Any, args: _Arguments, kwargs: Mapping[str, Any]) -> Any:
    """The function's result, with a twin or else computed from one. NotImplemented if it has neither."""
    tensors = list(_tensors((args, list(kwargs.values()))))
    found = [twin for twin in map(selections.twin, tensors) if twin]
    if not found or "out" in kwargs or any(twin.choice != found[0].choice for twin in found):
        return NotImplemented
    name, twin = getattr(func, "__name__", "").strip("_"), found[0]
    call, behind = _Call(selections, func, args, kwargs, twin), twin.whole.ndim - twin.axis - 1
    if name in _ANY_VALUE | _SOME_VALUES:
        is_search = name == "where" and len(args) + len(kwargs) == 1
        gives_only_a_type = name == "to" and not selections.twin(args[0])
        if is_search or gives_only_a_type or not _aligned(selections, tensors, behind):
            return NotImplemented
        whole = call.on_twins(1 if name in _SOME_VALUES else None)
        return call.beside(whole, whole.ndim - behind - 1)
    if name == "cat" and len(found) == len(tensors) and all(one.axis == twin.axis for one in found):
        return (
            NotImplemented if twin.axis in (call.axes() or [0]) else call.beside(call.on_twins(), twin.axis)
        )
    if len(found) > 1 or not args or selections.twin(args[0]) is not twin:
        return NotImplemented
    if name == "embedding" or (name in _ON_THE_LAST_AXIS and _keeps_rows(name, args, behind)):
        return call.beside(call.on_twins(0), twin.axis)
    if name in _ALONG_AN_AXIS and (axes := call.axes()):
        return call.beside(call.on_twins(-torch.inf if twin.axis in axes else 0), twin.axis)
    if name in _REDUCTIONS and len(tensors) == 1:
        return _reduce(name, call)
    return _rearrange(name, call)


def _rearrange(name: str, call: _Call) -> Any:
    twin = call.twin
    if name == "getitem":
        return _index(call)
    if name in ("index_select", "gather") and len(call.args) == 3:
        if call.axes() == [twin.axis]:
            return NotImplemented if twin.length is None else call.on_twins()
        return call.beside(call.on_twins(), twin.axis) if name == "index_select" else NotImplemented
    axis = None if call.kwargs else _moved_axis(name, call.args[1:], twin)
    return NotImplemented if axis is None else call.beside(call.on_twins(), axis)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _aligned(selections: Selections, operands: list[Tensor], behind: int) -> bool:
    """Whether the selections meet row by row, and every other operand is the same for all rows."""

    def fits(operand: Tensor) -> bool:
        if twin := selections.twin(operand):
            return operand.ndim - twin.axis - 1 == behind
        size = operand.shape[-behind - 1] if operand.ndim > behind else 1
        return isinstance(size, int) and size == 1

    return all(map(fits, operands))


def _keeps_rows(name: str, args: _Arguments, behind: int) -> bool:
    if len(args) < 2 or not behind:
        return False
    return len(args[1]) <= behind if name == "layer_norm" else args[1].ndim <= 2


def _reduce(name: str, call: _Call) -> Any:
    args, kwargs, twin = call.args, call.kwargs, call.twin
    is_spread = name in ("std", "var") and any(isinstance(one, bool) for one in args[1:])
    if is_spread or (name == "norm" and len(args) > 1):
        return NotImplemented  # these arguments are not axes
    axes = call.axes() or list(range(twin.whole.ndim))
    keepdim = args[2] if len(args) > 2 else kwargs.get("keepdim", kwargs.get("keepdims", False))
    if twin.axis not in axes:
        return call.beside(
            call.on_twins(), twin.axis - (0 if keepdim else sum(axis < twin.axis for axis in axes))
        )
    if name in ("sum", "any", "all") or (name == "norm" and kwargs.get("p", 2) in ("fro", 1, 2)):
        return call.on_twins(int(name == "all"))
    if name == "norm" or not twin.whole.is_floating_point() or kwargs.get("dtype"):
        return NotImplemented
    beaten = torch.inf if name in ("amin", "min") else -torch.inf
    if name in ("amax", "amin"):
        return getattr(twin.filled(beaten), name)(axes, keepdim)
    if name in ("mean", "std", "var"):
        return _moment(name, twin, axes, keepdim, kwargs)
    if name in ("max", "min") and twin.length is None and call.axes():
        # The positions that it also returns count only the chosen rows.
        values, places = call.on_twins(beaten)
        places = twin.chosen.int().cumsum(0, dtype=torch.int32)[places].long() - 1
        return getattr(torch.return_types, name)((values, places))
    return call.on_twins(beaten)


def _moment(name: str, twin: Twin, axes: list[int], keepdim: bool, kwargs: Mapping[str, Any]) -> Tensor:
    count = twin.chosen.to(twin.whole.dtype).sum()
    for axis in axes:
        count = count if axis == twin.axis else count * twin.whole.shape[axis]
    if name == "mean":
        return twin.filled(0).sum(axes, keepdim) / count
    centred = replace(twin, whole=twin.whole - twin.filled(0).sum(axes, True) / count).filled(0)
    correction = kwargs.get("correction")
    correction = int(kwargs.get("unbiased", True)) if correction is None else correction
    variance = (centred * centred).sum(axes, keepdim) / (count - correction).clamp(min=0)
    return variance if name == "var" else variance.sqrt()


def _index(call: _Call) -> Any:
    index, twin = call.args[1], call.twin
    parts = list(index) if isinstance(index, tuple) else [index]
    others = [part for part in parts if not (part is None or part is ... or type(part) in (int, slice))]
    if not all(isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64) for part in others):
        return NotImplemented
    rest = [slice(None)] * (twin.whole.ndim - sum(part is not None and part is not ... for part in parts))
    at = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = rest
    at = [n for n, part in enumerate(parts) if part is not None][twin.axis]
    row = parts[at]
    if isinstance(row, slice):
        if others or not (row.start is row.stop is row.step is None):
            return NotImplemented
        return call.beside(twin.whole[tuple(parts)], sum(type(part) is not int for part in parts[:at]))
    if twin.length is None:
        return NotImplemented
    if isinstance(row, Tensor):
        parts[at] = torch.where(row < 0, row + twin.length, row)
    elif row < 0:
        parts[at] = 0
        return twin.whole.index_select(twin.axis, (twin.length + row)[None])[tuple(parts)]
    return twin.whole[tuple(parts)].clone()


def _moved_axis(name: str, options: _Arguments, twin: Twin) -> int | None:
    """Where the rows are after a change of layout."""
    rank, axis = twin.whole.ndim, twin.axis
    options = tuple(options[0]) if options and isinstance(options[0], list | tuple) else options
    if not options or not all(type(option) is int for option in options):
        return None
    if name == "unsqueeze":
        return axis + int(options[0] % (rank + 1) <= axis)
    axes = [option % rank for option in options]
    if name == "permute":
        return axes.index(axis)
    if name == "transpose":
        return sum(axes) - axis if axis in axes else axis
    if name == "squeeze" and all(one > axis for one in axes):
        return axis
    return None
