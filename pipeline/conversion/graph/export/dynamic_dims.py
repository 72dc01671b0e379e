"""Keeping dynamic dims dynamic, under the zoo's names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import onnx_ir as ir
import sympy
import torch
from torch import nn

from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.user_errors import Line
from pipeline.conversion.graph.export.failures import Site, running_lines
from pipeline.core.errors import ModelError
from pipeline.core.signature import SIDES, Signature, is_sum, same_sum, size_of, terms_of

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class TracedAxis(NamedTuple):
    input: str
    dim: str  # as the signature has it
    size: Any  # as the exporter has it, in sympy


def tracing_sizes(signature: Signature) -> dict[str, int]:
    """Sizes near the optimum, but not 1, which the exporter takes for a dim that broadcasts."""
    sizes = signature.sizes("opt")
    sizes = {name: size if size > 1 else _smallest_above_one(signature, name) for name, size in sizes.items()}
    # Libraries skip resizing position embeddings for a square of their own size, where it does nothing.
    height, width = SIDES
    if width in sizes and sizes.get(height, sizes[width]) == sizes[width]:
        bounds = signature.profiles[0][width]
        sizes[width] = max(bounds.max if bounds.max > bounds.opt else bounds.min, 2)
    return sizes


def _smallest_above_one(signature: Signature, name: str) -> int:
    return min((max(p[name].min, 2) for p in signature.profiles if p[name].max > 1), default=2)


def traced_axes(inputs: Sequence[Any], signature: Signature) -> list[TracedAxis]:
    return [
        TracedAxis(spec.name, axis, private_api.expression_of(size))
        for spec, tensor in zip(signature.inputs, inputs, strict=True)
        for axis, size in zip(spec.shape, tensor.shape, strict=True)
        if isinstance(axis, str)
    ]


def symbol_names(
    axes: list[TracedAxis], signature: Signature, places: list[tuple[Any, Line]]
) -> dict[Any, str]:
    """The dim or the sum that each of the exporter's symbols stands for. One that is not free is an error."""
    names = {size: dim for _, dim, size in reversed(axes) if size.is_Symbol}
    meanings = {symbol: _as_formula(dim) for symbol, dim in names.items()}
    for name, dim, size in axes:
        # Once the code has tied a sum to its terms, the exporter writes any one of them by the others.
        if (needed := size.xreplace(meanings)) == _as_formula(dim):
            continue
        if size.is_Symbol:
            cause = f"The model needs the dims {needed} and {dim} to be equal"
            raise ModelError(cause, "Give both one name in `inputs`.")
        if size.free_symbols and size.free_symbols <= names.keys():
            raise ModelError(
                f"The model needs the dim {dim} of {name} to be {needed}",
                "Write an axis that is a sum of others as one, such as `past + new`, or give each one size.",
            )
        traced = size_of(dim, tracing_sizes(signature))
        lines = [line for fact, line in places if fact.is_Equality and fact.rhs == traced]
        site = Site(lines[:1])
        own = "Use tensor.shape, not a constant, len(), int() or range(); or give the dim one size."
        raise ModelError(
            f"The model fixes the dim {dim} of {name} at {traced}{site}",
            own if site.is_users else "Give the dim one size, with an entry for each size that you need.",
        )
    return names


def _as_formula(axis: str) -> Any:
    return sympy.Add(*(sympy.Symbol(term) if isinstance(term, str) else term for term in terms_of(axis)))


@contextmanager
def watching_comparisons() -> Iterator[dict[Any, Line]]:
    """The last line at which an operator read each dim as a number, or compared it with one."""
    lines: dict[Any, Line] = {}
    compare, read = torch.SymInt.__eq__, getattr(*private_api.SIZE_READER)

    def note(size: Any, number: Any) -> None:
        if type(number) is int and number > 1 and size.is_Symbol and (running := running_lines()):
            lines[sympy.Eq(size, number, evaluate=False)] = running[-1]

    def equals(size: Any, other: Any) -> Any:
        note(private_api.formula_of(size), other)
        return compare(size, other)

    def as_number(node: Any, *place: Any) -> Any:
        note(node.expr, node.hint)
        return read(node, *place)

    with (
        mock.patch.object(torch.SymInt, "__eq__", equals),
        mock.patch.object(*private_api.SIZE_READER, as_number),
    ):
        yield lines


@contextmanager
def static_channels(network: Network) -> Iterator[None]:
    """Stop a trace at a convolution whose channels follow a dynamic dim, while its name is still known."""
    refusals: list[ModelError] = []

    def check(path: str, layer: Any, arguments: tuple[Any, ...]) -> None:
        channels = arguments[0].shape[-len(layer.kernel_size) - 1] if arguments else 0
        if isinstance(channels, torch.SymInt) and _varies(private_api.expression_of(channels)):
            cause = (
                f"The convolution {network.users_path(path) or type(layer).__name__} takes "
                f"{layer.in_channels} channels, but is given a dynamic channel dimension"
            )
            refusals.append(ModelError(cause, "Write the number of channels in the input's `shape`."))
            raise refusals[0]

    with ExitStack() as hooks:
        for path, layer in network.named_modules():
            if isinstance(layer, _CONVOLUTIONS):
                hooks.enter_context(layer.register_forward_pre_hook(partial(check, path)))
        yield
    if refusals:  # the exporter tried again, in a mode where the hook sees only plain numbers
        raise refusals[0]


def _varies(size: Any) -> bool:
    """A reshape can leave a constant spelt with symbols, as in (12 * batch) // batch."""
    return len({size.subs(dict.fromkeys(size.free_symbols, value)) for value in (64, 96)}) > 1


def rename_dims(model: ir.Model, axes: list[TracedAxis], signature: Signature) -> None:
    """From the exporter's symbols and formulas to the zoo's names."""
    whole = {str(size): dim for _, dim, size in axes}
    words = {str(size): f"({dim})" if is_sum(dim) else dim for _, dim, size in axes if size.is_Symbol}
    sums = [dim for _, dim, _ in axes if is_sum(dim)]

    def renamed(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int) or dim.value is None:
            return dim if isinstance(dim, int) else None
        text = whole.get(dim.value) or re.sub(r"\w+", lambda word: words.get(word[0], word[0]), dim.value)
        return next((own for own in sums if same_sum(own, text)), text)

    for value, spec in zip(model.graph.inputs, signature.inputs, strict=True):
        value.shape = ir.Shape(spec.shape)
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([renamed(dim) for dim in value.shape])
