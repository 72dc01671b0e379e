"""A model's `inputs` and its data, from tensors and arrays."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.conversion.checkpoint.description import BATCH, DEFAULT_BATCH
from pipeline.core.batches import Arrays
from pipeline.core.errors import UsageError
from pipeline.core.nesting import entries_of


def described(module: nn.Module, example: Any, inputs: Mapping[str, Any], dims: Any) -> dict[str, Any]:
    """The keys `inputs` and `dims`. What the caller says of either wins over what the example shows."""
    arrays = _arguments(module, example)
    if unknown := inputs.keys() - arrays.keys():
        raise UsageError(
            f"`inputs` has {min(unknown)}, and the example has {', '.join(arrays)}", "Use one of those names."
        )
    batch = next((len(array) for array in arrays.values() if array.ndim), 0)
    specs = {}
    for name, array in arrays.items():
        shape = [BATCH, *array.shape[1:]] if array.shape[:1] == (batch,) else list(array.shape)
        given = inputs.get(name, {})
        specs[name] = {"dtype": array.dtype.name, "shape": shape}
        specs[name] |= given if isinstance(given, Mapping) else {"shape": given}
    has_batch = any(BATCH in spec["shape"] for spec in specs.values())
    if has_batch and batch > DEFAULT_BATCH.max and isinstance(dims or {}, Mapping):
        dims = {BATCH: [DEFAULT_BATCH.min, DEFAULT_BATCH.opt, batch], **(dims or {})}
    return {"inputs": specs, "dims": dims}


def samples(data: Any, option: str) -> Arrays:
    """Under the names that an .npz file gives them: those of a dict, or else `arr_0`, `arr_1` and so on."""
    if isinstance(data, Mapping):
        return dict(pair for name, value in data.items() for pair in _arrays(name, value, option))
    arrays = _arrays("data", data if isinstance(data, tuple) else (_array("data", data, option),), option)
    return {f"arr_{position}": array for position, (_, array) in enumerate(arrays)}


def labels(given: Any) -> np.ndarray:
    array = _array("labels", given, "labels") if isinstance(given, torch.Tensor) else np.asarray(given)
    # A pandas column holds its texts as objects, which only a pickle could store.
    return _array("labels", np.array(array.tolist()) if array.dtype == object else array, "labels")


def _arguments(module: nn.Module, example: Any) -> Arrays:
    signature = inspect.signature(module.forward)
    try:
        if isinstance(example, Mapping):
            bound = signature.bind(**example)
        else:
            bound = signature.bind(*(example if isinstance(example, tuple) else (example,)))
    except TypeError as error:
        raise UsageError(
            f"`example_inputs` does not fit forward({', '.join(signature.parameters)}): {error}",
            "Give one tensor, a tuple of its arguments, or a dict of them by name.",
        ) from None
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            named |= {f"{name}_{position}": item for position, item in enumerate(value)}
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif value is not parameter.default:
            named[name] = value
    if unset := [name for name, value in named.items() if value is None]:
        raise _no_tensor(unset[0], None, "example_inputs")  # leaving it out would give it another value
    return samples(named, "example_inputs")


def _arrays(name: str, value: Any, option: str) -> Iterator[tuple[str, np.ndarray]]:
    entries = entries_of(value)
    if entries is None:
        yield name, _array(name, value, option)
    for key, entry in (entries or {}).items():
        yield from _arrays(f"{name}.{key}", entry, option)


def _array(name: str, value: Any, option: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    raise _no_tensor(name, value, option)


def _no_tensor(name: str, value: Any, option: str) -> UsageError:
    remedy = (
        "A graph takes only tensors. Wrap the module in one whose forward() passes that value."
        if option == "example_inputs"
        else "Give an array with a row per sample, a dict or tuple of them, a path or 'file.py:function'."
    )
    return UsageError(f"In `{option}`, {name} is a {type(value).__name__} and not a tensor", remedy)
