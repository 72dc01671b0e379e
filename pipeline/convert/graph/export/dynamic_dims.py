"""Keeping dynamic dims dynamic, under the zoo's names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from pipeline.convert.checkpoint.module.network import Network
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature


def tracing_sizes(signature: Signature) -> dict[str, int]:
    """Sizes near the optimum, but not 1, which the exporter takes for a dim that broadcasts."""
    sizes = signature.sizes("opt")
    return {name: size if size > 1 else _smallest_above_one(signature, name) for name, size in sizes.items()}


def _smallest_above_one(signature: Signature, name: str) -> int:
    return min((max(p[name].min, 2) for p in signature.profiles if p[name].max > 1), default=2)


def symbol_names(inputs: Sequence[Any], signature: Signature, places: Mapping[Any, str]) -> dict[Any, str]:
    """The dim that each symbol of the traced `inputs` stands for. One that is no longer free is an error."""
    names: dict[Any, str] = {}
    for spec, tensor in zip(signature.inputs, inputs, strict=True):
        for name, size in zip(spec.shape, tensor.shape, strict=True):
            if not isinstance(name, str):
                continue
            if _is_frozen(size):
                traced = tracing_sizes(signature)[name]
                lines = [line for fact, line in places.items() if fact.is_Equality and fact.rhs == traced]
                raise ModelError(
                    f"The model fixes the dim {name} of {spec.name} at {traced}"
                    + (f", at {lines[0]}" if lines else ""),
                    "Use tensor.shape, not a constant, len(), int() or range(); or give the dim one size.",
                )
            if (other := names.setdefault(size.node.expr, name)) != name:
                raise ModelError(
                    f"The model needs the dims {other} and {name} to be equal",
                    "Give both one name in `inputs`.",
                )
    return names


def _is_frozen(size: Any) -> bool:
    """The exporter may keep a symbol for a size that it has pinned to one value."""
    if isinstance(size, int) or not size.node.expr.is_Symbol:
        return True
    return size.node.shape_env.var_to_range[size.node.expr].is_singleton()


@contextmanager
def static_channels(network: Network) -> Iterator[None]:
    """Stop a trace at a convolution whose channels follow a dynamic dim, while its name is still known."""
    refusals: list[ModelError] = []

    def check(path: str, layer: Any, arguments: tuple[Any, ...]) -> None:
        channels = arguments[0].shape[-len(layer.kernel_size) - 1] if arguments else 0
        if isinstance(channels, torch.SymInt) and _varies(channels.node.expr):
            cause = (
                f"The convolution {network.users_path(path) or type(layer).__name__} takes "
                f"{layer.in_channels} channels, but is given a dynamic channel dimension"
            )
            refusals.append(ModelError(cause, "Write the number of channels in the input's `shape`."))
            raise refusals[0]

    with ExitStack() as hooks:
        for path, layer in network.named_modules():
            if isinstance(layer, torch.nn.modules.conv._ConvNd):
                hooks.enter_context(layer.register_forward_pre_hook(partial(check, path)))
        yield
    if refusals:  # the exporter tried again, in a mode where the hook sees only plain numbers
        raise refusals[0]


def _varies(size: Any) -> bool:
    """A reshape can leave a constant spelt with symbols, as in (12 * batch) // batch."""
    return len({size.subs(dict.fromkeys(size.free_symbols, value)) for value in (64, 96)}) > 1


def rename_dims(model: ir.Model, names: dict[str, str]) -> None:
    def renamed(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int) or dim.value is None:
            return dim if isinstance(dim, int) else None
        return names.get(dim.value) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), dim.value)

    outputs = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *outputs):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([renamed(dim) for dim in value.shape])
