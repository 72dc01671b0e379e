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

import onnx_ir as ir
import sympy
import torch

from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.user_errors import Line, is_model_code
from pipeline.conversion.graph.export.dynamic_dims import tracing_sizes
from pipeline.conversion.graph.export.first_difference import (
    EXPORTERS_FAULT,
    agrees,
    first_difference,
    lines_run,
)
from pipeline.core.batches import Run
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature, dims_in, size_of
from pipeline.runtime.runners.emulation import session_as_written

Sizes = dict[str, int]
Places = dict[Any, Line]  # a sympy condition, and the line of the model's code that relied on it

_CONVERSIONS = {torch.SymBool: ["__bool__"], torch.SymInt: ["__bool__", "__int__", "__index__"]}


@dataclass(frozen=True)
class Doubt:
    sizes: Sizes
    condition: str = "the condition that it was traced under"
    line: Line | None = None
    is_rounding: bool = False


@contextmanager
def watching_sizes() -> Iterator[Places]:
    """Record where the model's code turns a symbolic size into a plain bool or int."""
    places: Places = {}

    def watched(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert(value: Any) -> Any:
            expression, caller = private_api.formula_of(value), sys._getframe(1)
            result = original(value)
            if is_model_code(caller.f_code.co_filename):
                if isinstance(value, torch.SymBool):
                    condition = expression if result else sympy.Not(expression)
                else:
                    condition = sympy.Eq(expression, result)
                places.setdefault(condition, Line(caller.f_code.co_filename, caller.f_lineno))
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
    own = [condition for condition, line in places.items() if line.is_users]
    conditions = [*own, *private_api.assumptions(traced, names)]
    corners = [sizes for _, sizes in signature.cases()]
    found: dict[tuple[int, ...], Doubt] = {}
    for condition in dict.fromkeys(conditions):
        if not condition.free_symbols or not condition.free_symbols <= names.keys():
            continue
        # Validation runs every corner anyway. For the user's own line, an error that names it is worth more.
        if condition not in own and any(_breaks(condition, names, sizes) for sizes in corners):
            continue
        candidates = _candidates(signature, dims_in(names[symbol] for symbol in condition.free_symbols))
        if sizes := next((sizes for sizes in candidates if _breaks(condition, names, sizes)), None):
            text = str(condition.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()}))
            found.setdefault(tuple(sizes.values()), Doubt(sizes, text, places.get(condition)))
    return list(found.values())


def settle(
    open_doubts: list[Doubt], model: ir.Model, network: Network, signature: Signature, scratch: Path
) -> None:
    if not open_doubts:
        return
    graph = session_as_written(model, scratch, torch.get_num_threads())
    for doubt in open_doubts:
        inputs = network.made_up_inputs(signature, doubt.sizes)
        try:
            expected = network.run(inputs)
        except ModelError:
            print(f"The model needs {doubt.condition}: PyTorch itself fails at {_shown(doubt.sizes)}.")
            continue
        if not agrees(graph, inputs, expected):
            raise _wrong_graph(doubt, graph, model, network, signature, scratch)


def _wrong_graph(
    doubt: Doubt, graph: Run, model: ir.Model, network: Network, signature: Signature, scratch: Path
) -> ModelError:
    """The code is the cause only if it takes another path at that size, and the traced path is right."""
    if doubt.is_rounding:
        return ModelError(
            f"The exported graph is wrong at {_shown(doubt.sizes)}: it multiplies a size by a fraction, "
            "such as a `scale_factor`, in float32, which there rounds otherwise than PyTorch",
            "Compute the size in whole numbers, as in `size=height * 7 // 10`, or give the dim one size.",
        )
    sizes = tracing_sizes(signature)
    inputs = network.made_up_inputs(signature, sizes)
    if agrees(graph, inputs, network.run(inputs)):
        traced, sizes = lines_run(network, inputs), doubt.sizes
        inputs = network.made_up_inputs(signature, sizes)
        paths = itertools.zip_longest(traced, lines_run(network, inputs))
        if fork := next((taken or left for left, taken in paths if left != taken), None):
            line = doubt.line or fork
            own = "Compute the same thing without that branch, or narrow `dims` to one side of it."
            return ModelError(
                f"The model's code depends on a size, at {line}: "
                f"its graph holds only where {doubt.condition}, and is wrong at {_shown(sizes)}",
                own if line.is_users else "Narrow `dims` to one side of it, with an entry for each side.",
            )
    found = first_difference(model, network, inputs, scratch) or ""
    return ModelError(f"The exported graph is wrong at {_shown(sizes)}. {found}".strip(), EXPORTERS_FAULT)


def _shown(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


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
