"""Finding the state dict in a checkpoint, and matching its names to a module's."""

import argparse
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import ModelError
from pipeline.core.wording import some_of

MAX_NESTING = 4

# What DataParallel, torch.compile, FSDP and activation checkpointing put into names.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
# Bookkeeping of BatchNorm and AveragedModel, which no output depends on.
_COUNTERS = frozenset({"num_batches_tracked", "n_averaged"})

State = Mapping[str, Any]


def find_state(checkpoint: Any, key: str | None, wanted: Collection[str], file: Path) -> State:
    """The one state dict in the checkpoint that has the `wanted` names, renamed to them.

    With none, it is the closest, so that the loader can say what is amiss.
    """
    root = select(checkpoint, key, file) if key else checkpoint
    found = {where: _renamed(state, wanted) for where, state in _state_dicts(root, key or "")}
    if not found:
        if not wanted:
            return {}
        raise ModelError(
            f"{file} holds no state dict{f' under {key}' if key else ''}", "Save `model.state_dict()` in it."
        )
    parts = {key: part for where, state in found.items() for key, part in _parts(where, state, wanted)}
    found |= parts
    shared = {where: len(state.keys() & wanted) for where, state in found.items()}
    closest = max(found, key=shared.__getitem__)
    # An average may leave out buffers, so a rival need not be complete to make the choice unclear.
    rivals = [where for where in found if shared[where] and (2 * shared[where] > shared[closest])]
    if any(not _same_weights(found[where], found[closest]) for where in rivals if where != closest):
        raise ModelError(
            f"{file} holds several sets of weights for this model: {some_of([w or '.' for w in rivals], 5)}",
            f"Choose one, as in `key: {rivals[-1]}`.",
        )
    if closest in parts:
        raise ModelError(
            f"{file} holds other tensors too, beside weights that have this model's names",
            f"To load only those, set `key: {closest}`.",
        )
    return found[closest]


def unwrapped_state(checkpoint: Any, key: str | None, file: Path) -> dict[str, torch.Tensor]:
    """The tensors at `key`, for a library that matches their names to its model by itself."""
    entries = _entries(select(checkpoint, key, file) if key else checkpoint)
    tensors = {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}
    if not tensors:
        raise ModelError(
            f"{file} holds {some_of(list(entries), 5)}, not weights", "Name the state dict with `key:`."
        )
    if all(name.partition(".")[0] in _WRAPPERS for name in tensors):
        return {_unwrapped(name): value for name, value in tensors.items()}
    return tensors


def select(checkpoint: Any, key: str, file: Path) -> Any:
    """Follow a dotted key through nested dicts and lists, and then through the prefixes of names."""
    entries = _entries(checkpoint)
    if key in entries:
        return entries[key]
    for name, value in entries.items():
        if key.startswith(f"{name}."):
            return select(value, key[len(name) + 1 :], file)
    prefix = f"{key}."
    if under := {name[len(prefix) :]: value for name, value in entries.items() if name.startswith(prefix)}:
        return under
    choices = list(dict.fromkeys(name.partition(".")[0] for name in entries))
    raise ModelError(f"{file} has no `{key}`, only {some_of(choices, 12) or 'nothing'}", "Correct `key:`.")


def is_counter(name: str) -> bool:
    return name.rpartition(".")[2] in _COUNTERS


def _entries(value: Any) -> Mapping[str, Any]:
    if isinstance(value, torch.nn.Module):
        return value.state_dict()
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if isinstance(value, list | tuple):
        return {str(position): item for position, item in enumerate(value)}
    if isinstance(value, Mapping):
        # A state dict is kept as it is, for the format versions that it carries as an attribute.
        has_plain_names = all(isinstance(name, str) for name in value)
        return value if has_plain_names else {str(name): item for name, item in value.items()}
    return {}


def _state_dicts(root: Any, root_key: str) -> Iterator[tuple[str, State]]:
    """Each mapping with tensors in it, and the key that leads there."""
    level, seen = [(root_key, root)], {id(root): root}
    for _ in range(MAX_NESTING + 1):
        deeper = []
        for where, value in level:
            entries = _entries(value)
            if any(isinstance(item, torch.Tensor) for item in entries.values()):
                yield where, entries
            for name, item in entries.items():
                if isinstance(item, Mapping | list | tuple | torch.nn.Module) and id(item) not in seen:
                    seen[id(item)] = item
                    deeper.append((f"{where}.{name}" if where else name, item))
        level = deeper


def _renamed(state: State, wanted: Collection[str]) -> State:
    """The state with wrappers' traces and a common prefix removed, if every name is then a wanted one."""
    names = [
        name for name, value in state.items() if isinstance(value, torch.Tensor) and not is_counter(name)
    ]
    if all(name in wanted for name in names):
        return state
    by_plain_name = {_unwrapped(name): name for name in wanted}
    best, best_count = state, sum(name in wanted for name in names)
    for prefix in _common_prefixes([_unwrapped(name) for name in names]):
        renames = {name: by_plain_name.get(_unwrapped(name).removeprefix(prefix), name) for name in state}
        count = sum(renames[name] in wanted for name in names)
        # A partial match is kept only so that the loader's error lists the names that really differ.
        if count > best_count and len(set(renames.values())) == len(state):
            best, best_count = {renames[name]: value for name, value in state.items()}, count
    return best


def _parts(where: str, state: State, wanted: Collection[str]) -> Iterator[tuple[str, State]]:
    """Each prefix under which a state with other tensors too has most of the model, and the key for it."""
    by_plain_name = {_unwrapped(name): name for name in wanted}
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in (name for name in state if name not in wanted):
        steps = name.split(".")
        for depth in range(1, len(steps)):
            if own := by_plain_name.get(_unwrapped(".".join(steps[depth:]))):
                groups[".".join(filter(None, (where, *steps[:depth])))][own] = state[name]
                break
    return ((key, group) for key, group in groups.items() if 2 * len(group) > len(wanted))


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _common_prefixes(names: list[str]) -> Iterator[str]:
    prefix = ""
    for part in names[0].split("."):
        if not all(name.startswith(prefix) for name in names):
            return
        yield prefix
        prefix += f"{part}."


def _same_weights(one: State, other: State) -> bool:
    pairs = [(one[name], other[name]) for name in one.keys() & other.keys()]
    tensors = [(a, b) for a, b in pairs if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)]
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in tensors)
