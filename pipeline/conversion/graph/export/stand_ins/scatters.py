"""Scatters that reduce. The exporter overwrites where a mean is asked for, and has no `index_reduce`."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def translations() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        aten.scatter_add.default: _scatter_add,
        aten.scatter_reduce.two: _scatter_reduce,
        aten.index_reduce.default: _index_reduce,
    }


def _scatter_add(self: Any, dim: int, index: Any, src: Any) -> Any:
    return _scatter_reduce(self, dim, index, src, "sum")


def _scatter_reduce(self: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool = True) -> Any:
    dtype, shape = self.dtype, op.Shape(self)
    if not len(self.shape):
        self, index, src = (op.Reshape(each, [-1]) for each in (self, index, src))
    elif src.shape != index.shape:  # it may be the larger
        src = op.Slice(src, [0] * len(self.shape), op.Shape(index))
    return op.Reshape(_reduced(self, dim, index, src, reduce, include_self, dtype), shape, allowzero=1)


def _index_reduce(
    self: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Any:
    along = [-1 if axis == dim % len(self.shape) else 1 for axis in range(len(self.shape))]
    spread = op.Expand(op.Reshape(index, along), op.Shape(source))
    return _reduced(self, dim, spread, source, reduce, include_self, self.dtype)


def _reduced(data: Any, dim: int, index: Any, src: Any, reduce: str, own: bool, dtype: ir.DataType) -> Any:
    def filled(like: Any, number: int) -> Any:
        return op.Expand(op.Cast(op.Constant(value_int=number), to=dtype), op.Shape(like))

    def combined(start: Any, updates: Any, neutral: Any) -> Any:
        start = start if own else op.ScatterElements(start, index, neutral, axis=dim)
        return op.ScatterElements(start, index, updates, axis=dim, reduction=_REDUCTIONS[reduce])

    # An extreme may start from any one of the values that it is taken of.
    result = combined(data, src, src if reduce in ("amax", "amin") else filled(src, int(reduce == "prod")))
    if reduce != "mean":
        return result
    count = combined(filled(data, 1), filled(src, 1), filled(src, 0))
    return op.Div(result if dtype.is_floating_point() else op.Sub(result, op.Mod(result, count)), count)
