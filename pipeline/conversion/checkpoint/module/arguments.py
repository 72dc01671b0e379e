"""Passing the zoo's inputs to a module's forward(): by name, and the rest in order."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from pipeline.conversion.checkpoint.module.containers import Pack, annotation_of_scripted, packer, resolved
from pipeline.core.errors import ModelError

Call = Callable[[nn.Module, Mapping[str, torch.Tensor]], Any]

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def call_by_name(model: nn.Module, inputs: tuple[str, ...]) -> Call:
    annotations = {p.name: p.annotation for p in _parameters(model) if p.kind not in _VARIADIC}
    packs: dict[str, Pack] = {}
    for name in inputs:
        root = _root(name, inputs, annotations)
        annotation = resolved(annotations.get(root), model.forward) if root != name else None
        packs[root] = packs.get(root) or packer(root, inputs, annotation)
    positional, keywords = _arguments(model, tuple(packs))
    return lambda module, tensors: module(
        *(packs[name](tensors) for name in positional),
        **{parameter: packs[name](tensors) for parameter, name in keywords.items()},
    )


def _root(name: str, inputs: tuple[str, ...], annotations: Mapping[str, Any]) -> str:
    """The argument that an input is, or lies in. A dot may also be part of a plain name, as in `input.1`."""
    root, _, rest = name.partition(".")
    is_alone = sum(other.partition(".")[0] == root for other in inputs) == 1
    is_plain = annotations.get(root, _Parameter.empty) in (_Parameter.empty, torch.Tensor)
    if is_alone and is_plain and rest.isdecimal() and int(rest):
        return name
    return root if root in annotations or len(inputs) > len(annotations) else name


def _arguments(model: nn.Module, inputs: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
    """The inputs to pass by position, and the input for each keyword."""
    parameters = _parameters(model)
    named = {p.name: p for p in parameters if p.kind not in _VARIADIC}
    takes = {p.kind for p in parameters}
    bound = {name: name for name in inputs if name in named}
    rest = [name for name in inputs if name not in named]
    free = [p for p in named.values() if p.name not in bound and p.kind is not p.KEYWORD_ONLY]
    if bound and _Parameter.VAR_KEYWORD in takes:
        free = [p for p in free if p.default is p.empty]
    for name, parameter in zip(list(rest), free, strict=False):
        meant = difflib.get_close_matches(name, [other for other in named if other not in bound], 1, 0.8)
        if meant and meant[0] != parameter.name:
            raise ModelError(f"forward() has no parameter {name}", f"Did you mean {meant[0]} in `inputs`?")
        bound[parameter.name] = rest.pop(0)
    absent = [p.name for p in named.values() if p.default is p.empty and p.name not in bound]
    if absent or (rest and not takes & set(_VARIADIC)):
        raise ModelError(
            f"`inputs` has {', '.join(inputs)}, but forward() takes {', '.join(named) or 'nothing'}",
            "List each parameter that has no default, and only parameters that it has.",
        )
    positional: list[str] = []
    for parameter in named.values():
        if parameter.name not in bound or parameter.kind is parameter.KEYWORD_ONLY:
            break
        # Decorators in transformers look some arguments up by keyword only, so positions are a last resort.
        if parameter.kind is parameter.POSITIONAL_ONLY or rest or not positional:
            positional.append(bound.pop(parameter.name))
    if _Parameter.VAR_POSITIONAL in takes:
        return positional + rest, bound
    return positional, bound | {name: name for name in rest}


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    if isinstance(model, torch.jit.ScriptModule):
        arguments: Any = model.forward.schema.arguments[1:]
        return [
            _Parameter(
                argument.name.replace(".", "_"),
                _Parameter.POSITIONAL_OR_KEYWORD,
                default=None if argument.has_default_value() else _Parameter.empty,
                annotation=annotation_of_scripted(argument.type),
            )
            for argument in arguments
        ]
    return list(inspect.signature(model.forward).parameters.values())
