"""Naming what a model returns, and keeping the outputs that the zoo asks for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pipeline.core.errors import ModelError
from pipeline.core.nesting import entries_of

T = TypeVar("T")

UNNAMED = "output"


def named_outputs(
    result: Any, leaf: type[T], wanted: Sequence[str | int], default: str = UNNAMED
) -> dict[str, T]:
    """The values of type `leaf` in `result`, however it nests them, under dotted names.

    Positions count entries that are None, so that a name does not shift when another output is switched off.
    """
    entries = entries_of(result)
    anonymous = entries is None or (isinstance(result, list | tuple) and not hasattr(result, "_fields"))
    if entries is None:
        entries = {default: result}
    elif anonymous:
        entries = {f"{default}_{position}": value for position, value in entries.items()}
    outputs = {name: value for key, entry in entries.items() for name, value in leaves(entry, leaf, key)}
    if not outputs:
        raise ModelError(
            f"The model returns no tensor, but a {type(result).__name__}", "Return tensors from forward()."
        )
    if not wanted:
        return outputs
    new_names = [name for name in wanted if isinstance(name, str) and not _under(name, outputs)]
    if anonymous and len(set(new_names)) == len(wanted) == len(outputs):
        return dict(zip(new_names, outputs.values(), strict=True))
    return {name: outputs[name] for choice in wanted for name in _chosen(choice, list(entries), outputs)}


def _chosen(choice: str | int, keys: list[str], outputs: Mapping[str, Any]) -> list[str]:
    if isinstance(choice, int):
        names = _under(keys[choice], outputs) if -len(keys) <= choice < len(keys) else []
    else:
        names = _under(choice, outputs)
    if not names:
        raise ModelError(
            f"`outputs` asks for {choice}, but the model returns {', '.join(outputs)}",
            "Choose among these, by name or by position from 0.",
        )
    return names


def _under(key: str, outputs: Mapping[str, Any]) -> list[str]:
    return [name for name in outputs if f"{name}.".startswith(f"{key}.")]


def leaves(value: Any, leaf: type[T], name: str = "") -> Iterator[tuple[str, T]]:
    if isinstance(value, leaf):
        yield name, value
    else:
        for key, entry in (entries_of(value) or {}).items():
            yield from leaves(entry, leaf, f"{name}.{key}")
