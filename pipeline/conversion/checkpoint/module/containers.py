"""Putting inputs with dotted names into the dicts, lists, tuples and dataclasses that forward() takes."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from pipeline.core.errors import ModelError

Pack = Callable[[Mapping[str, Tensor]], Any]


def packer(path: str, inputs: Sequence[str], annotation: Any) -> Pack:
    """Makes the value at `path` of the inputs. With no annotation, 0, 1, ... make a list and names a dict."""
    below = [name.removeprefix(f"{path}.") for name in inputs if name.startswith(f"{path}.")]
    if not below:
        return lambda tensors: tensors[path]
    if path in inputs:
        raise ModelError(f"`inputs` has both {path} and {path}.{below[0]}", "Keep one of them.")
    keys = list(dict.fromkeys(name.partition(".")[0] for name in below))
    make, annotations = _container(path, keys, annotation)
    parts = {key: packer(f"{path}.{key}", inputs, annotations.get(key)) for key in keys}
    return lambda tensors: make({key: pack(tensors) for key, pack in parts.items()})


def resolved(annotation: Any, owner: Any) -> Any:
    """One annotation of a function or a class. Another may name what only a type checker imports."""
    names = getattr(inspect.unwrap(owner), "__globals__", None) or vars(inspect.getmodule(owner) or object)
    try:
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, dict(names))["it"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return None


def annotation_of_scripted(kind: Any) -> Any:
    """A TorchScript type as Python's."""
    parts = tuple(map(annotation_of_scripted, kind.containedTypes()))
    match kind.kind():
        case "OptionalType":
            return parts[0]
        case "DictType" | "ListType" | "TupleType":
            origin = {"DictType": dict, "ListType": list, "TupleType": tuple}[kind.kind()]
            return types.GenericAlias(origin, parts)
    return {"TensorType": Tensor, "IntType": int}.get(kind.kind())


def _container(path: str, keys: list[str], annotation: Any) -> tuple[Callable[[Any], Any], dict[str, Any]]:
    """How to make it from its entries, and their annotations."""
    are_positions = all(key.isdecimal() for key in keys)
    annotation = _chosen(annotation, are_positions)
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if not isinstance(kind, type) or kind in (Any, object, type(None), Tensor, inspect.Parameter.empty):
        kind = list if are_positions and "0" in keys else dict
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return _record(path, keys, kind)
    if typing.is_typeddict(kind):
        return dict, _fields(kind)
    if issubclass(kind, Mapping):
        mapping: Any = dict if inspect.isabstract(kind) or kind.__name__ == "defaultdict" else kind
        as_key = int if are_positions and arguments[:1] == (int,) else str
        annotations = dict.fromkeys(keys, arguments[-1] if arguments else None)
        return lambda entries: mapping({as_key(key): entry for key, entry in entries.items()}), annotations
    if not are_positions or not (kind is tuple or issubclass(list, kind)):
        raise ModelError(
            f"`inputs` has {path}.{keys[0]}, but forward() takes {path} as a {kind.__name__}",
            f"Number the items of a list or tuple, as in {path}.0. For any class but a dict, a dataclass "
            "or a named tuple, have the factory wrap the model in a module that makes it.",
        )
    is_fixed = kind is tuple and bool(arguments) and ... not in arguments
    length = max(max(map(int, keys)) + 1, len(arguments) if is_fixed else 0)
    each = arguments if is_fixed else arguments[:1] * length
    sequence = tuple if kind is tuple else list
    positions = list(map(str, range(length)))
    return lambda entries: sequence(map(entries.get, positions)), dict(zip(positions, each, strict=False))


def _chosen(annotation: Any, are_positions: bool) -> Any:
    """Of a union, the first container that has such keys."""
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    options = [option for option in typing.get_args(annotation) if option not in (Tensor, type(None))]

    def is_numbered(option: Any) -> bool:
        return (typing.get_origin(option) or option) in (list, tuple, Sequence)

    return next((option for option in options if is_numbered(option) == are_positions), [*options, None][0])


def _record(path: str, keys: list[str], kind: Any) -> tuple[Callable[[Any], Any], dict[str, Any]]:
    """A dataclass or a named tuple."""
    signature = inspect.signature(kind)
    by_position = {str(position): name for position, name in enumerate(getattr(kind, "_fields", ()))}
    names = {key: by_position.get(key, key) for key in keys}
    try:
        signature.bind(**dict.fromkeys(names.values()))
    except TypeError:
        raise ModelError(
            f"`inputs` has {', '.join(f'{path}.{key}' for key in keys)}, "
            f"but {kind.__name__} has {', '.join(signature.parameters)}",
            "List each field that has no default, and only fields that it has.",
        ) from None
    fields = _fields(kind)
    annotations = {key: fields.get(name) for key, name in names.items()}
    return lambda entries: kind(**{names[key]: entry for key, entry in entries.items()}), annotations


def _fields(kind: type) -> dict[str, Any]:
    return {
        name: resolved(annotation, base)
        for base in reversed(kind.__mro__)
        for name, annotation in inspect.get_annotations(base).items()
    }
