"""Sizes that a graph rounds otherwise than Python does: `int(90 * 0.7)` is 62, and in float32 it is 63."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy
import torch

from pipeline.conversion.checkpoint.module import private_api
from pipeline.core.signature import Signature, dims_in, size_of

_MOST_SIZES = 4096  # of a dim; the sizes that round otherwise recur


def rounded_otherwise(
    graph: torch.fx.Graph, names: Mapping[Any, str], signature: Signature
) -> Iterator[dict[str, int]]:
    """The first such size of each dim that is multiplied by a fraction. `names` has each symbol's dim."""
    for product in _products(graph):
        factor, size = product.as_coeff_Mul()
        if not size.free_symbols <= names.keys():
            continue
        for profile in signature.profiles:
            small = {name: min(max(bounds.min, 2), bounds.max) for name, bounds in profile.items()}
            for name in dims_in(names[symbol] for symbol in size.free_symbols):
                for step in range(profile[name].min, profile[name].max + 1)[:_MOST_SIZES]:
                    sizes = {**small, name: step}
                    values = {s: sympy.Integer(size_of(names[s], sizes)) for s in size.free_symbols}
                    if _differs(float(size.xreplace(values)), float(factor)):
                        yield sizes
                        break


def _differs(size: float, factor: float) -> bool:
    wide, narrow = size * factor, np.float32(size) * np.float32(factor)
    return bool(np.floor(wide) != np.floor(narrow))


def _products(graph: torch.fx.Graph) -> list[Any]:
    """Those whose factor float32 cannot hold."""
    values = [node.meta.get("val") for node in graph.nodes]
    sizes = [size for one in values for size in (one.shape if isinstance(one, torch.Tensor) else [one])]
    formulas = {private_api.formula_of(size) for size in sizes if isinstance(size, torch.SymInt)}
    factors = {one: one.as_coeff_Mul()[0] for formula in formulas for one in formula.atoms(sympy.Mul)}
    inexact = [one for one, by in factors.items() if by.is_Float and float(by) != float(np.float32(by))]
    return sorted(inexact, key=str)
