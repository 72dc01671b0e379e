"""What a trace took for granted about sizes, and whether the graph is right where that does not hold.

The exporter follows `if x.shape[1] % 8 == 0` into one branch, notes the condition, and then drops the note.
Most such notes are harmless, so each is put to the test at a size that breaks it.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import sympy
import torch

from pipeline.convert.checkpoint.module import private_api
from pipeline.convert.checkpoint.module.network import Network
from pipeline.convert.checkpoint.module.user_errors import is_users, place
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature, dims_in, size_of
from pipeline.runtime.runners.emulation import session_as_written

Sizes = dict[str, int]
Places = dict[Any, str]  # a sympy condition, and the line of the user's code that relied on it

_MAX_RELATIVE_ERROR = 1e-3  # far above fp32's noise
_CONVERSIONS = {torch.SymBool: ["__bool__"], torch.SymInt: ["__bool__", "__int__", "__index__"]}


@dataclass(frozen=True)
class Doubt:
    sizes: Sizes
    condition: str = "the condition that it was traced under"
    place: str = ""


@contextmanager
def watching_sizes() -> Iterator[Places]:
    """Record where the user's code turns a symbolic size into a plain bool or int."""
    places: Places = {}

    def watched(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert(value: Any) -> Any:
            expression, caller = private_api.formula_of(value), sys._getframe(1)
            result = original(value)
            if is_users(caller.f_code.co_filename):
                if isinstance(value, torch.SymBool):
                    condition = expression if result else sympy.Not(expression)
                else:
                    condition = sympy.Eq(expression, result)
                places.setdefault(condition, place(caller.f_code.co_filename, caller.f_lineno))
            return result

        return convert

    with ExitStack() as patches:
        for owner, names in _CONVERSIONS.items():
            watchers: Any = {name: watched(getattr(owner, name)) for name in names}
            patches.enter_context(mock.patch.multiple(owner, **watchers))
        yield places


def doubts(
    traced: torch.Tensor, names: Mapping[Any, str], places: Places, signature: Signature
) -> list[Doubt]:
    """A small size that breaks each assumption. `names` has the dim that each symbol stands for."""
    conditions = [*places, *private_api.assumptions(traced, names)]
    corners = [sizes for _, sizes in signature.cases()]
    found: dict[tuple[int, ...], Doubt] = {}
    for condition in dict.fromkeys(conditions):
        if not condition.free_symbols or not condition.free_symbols <= names.keys():
            continue
        # Validation runs every corner anyway. For the user's own line, an error that names it is worth more.
        if condition not in places and any(_breaks(condition, names, sizes) for sizes in corners):
            continue
        candidates = _candidates(signature, dims_in(names[symbol] for symbol in condition.free_symbols))
        if sizes := next((sizes for sizes in candidates if _breaks(condition, names, sizes)), None):
            text = str(condition.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()}))
            found.setdefault(tuple(sizes.values()), Doubt(sizes, text, places.get(condition, "")))
    return list(found.values())


def settle(
    open_doubts: list[Doubt], model: ir.Model, network: Network, signature: Signature, scratch: Path
) -> None:
    if not open_doubts:
        return
    graph = session_as_written(model, scratch, torch.get_num_threads())
    for doubt in open_doubts:
        inputs = network.made_up_inputs(signature, doubt.sizes)
        sizes = ", ".join(f"{name} = {size}" for name, size in doubt.sizes.items())
        try:
            expected = network.run(inputs)
        except ModelError:
            print(f"The model needs {doubt.condition}: PyTorch itself fails at {sizes}.")
            continue
        try:
            actual = graph(inputs)
        except ModelError:
            actual = {}
        if not all(name in actual and _close(actual[name], array) for name, array in expected.items()):
            raise ModelError(
                f"The model's code depends on a size{f', at {doubt.place}' if doubt.place else ''}: "
                f"its graph holds only where {doubt.condition}, and is wrong at {sizes}",
                "Compute the same thing without that branch, or narrow `dims` to one side of it.",
            )


def _breaks(condition: Any, names: Mapping[Any, str], sizes: Sizes) -> bool:
    try:
        return not condition.xreplace({s: sympy.Integer(size_of(axis, sizes)) for s, axis in names.items()})
    except (ZeroDivisionError, TypeError):
        return True


def _candidates(signature: Signature, varied: list[str]) -> Iterator[Sizes]:
    for profile in signature.profiles:
        small = {name: min(max(bounds.min, 2), bounds.max) for name, bounds in profile.items()}
        for name in sorted(varied):
            yield from ({**small, name: size} for size in _sizes(profile[name]))
        ends = [[(name, profile[name].min), (name, profile[name].max)] for name in sorted(varied)]
        yield from ({**small, **dict(corner)} for corner in itertools.product(*ends))


def _sizes(bounds: DimRange) -> list[int]:
    """Every small size, for conditions on divisibility; beyond, those that thresholds tend to have."""
    sizes = {*range(bounds.min, bounds.min + 65), bounds.opt, bounds.max}
    sizes |= {2**power + step for power in range(bounds.max.bit_length()) for step in (0, 1)}
    return sorted(size for size in sizes if bounds.min <= size <= bounds.max)


def _close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    finite = np.isfinite(expected)
    actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    return bool(np.linalg.norm(actual - expected) <= _MAX_RELATIVE_ERROR * np.linalg.norm(expected) + 1e-6)
