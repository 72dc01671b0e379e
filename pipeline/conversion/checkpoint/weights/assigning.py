"""Putting a checkpoint's weights into a module: all of them, or an error."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from pipeline.conversion.checkpoint.locating import find_checkpoint
from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.checkpoint.weights.checkpoints import read_checkpoint
from pipeline.conversion.checkpoint.weights.state_dicts import State, find_state, is_counter
from pipeline.core.errors import ModelError
from pipeline.core.wording import some_of


def load_weights(module: torch.nn.Module, source: Source) -> None:
    file, key = find_checkpoint(source)
    own = module.state_dict(keep_vars=True)
    found = find_state(read_checkpoint(file, source.loading.trust_pickle), key, own.keys(), file)
    # Values that are not tensors, and that the module has no place for, are notes such as the epoch.
    state: Any = OrderedDict(
        (name, value) for name, value in found.items() if name in own or isinstance(value, torch.Tensor)
    )
    private_api.keep_layer_versions(state, found, own)
    _share_tied(state, own, file)
    if misfits := [text for name in state if name in own and (text := _misfit(name, state[name], own[name]))]:
        absent = [name for name in own if name not in state]
        raise _mismatch(file, absent, [name for name in state if name not in own], misfits, {**own, **state})
    try:
        # The module's own hooks may rename and upgrade entries, so it has the last word on names.
        missing, unexpected = module.load_state_dict(state, strict=False)
    except (RuntimeError, KeyError) as error:
        raise ModelError(f"{file} does not fit the model: {str(error)[:600]}", _REMEDY) from error
    if any(not is_counter(name) for name in (*missing, *unexpected)):
        raise _mismatch(file, missing, unexpected, [], {**own, **state})


_REMEDY = "Check `architecture:` and its `args`. To load one part of the checkpoint, name it with `key:`."


def mismatch(
    where: Path, missing: Iterable[str], unexpected: Iterable[str], misfits: Iterable[str], remedy: str
) -> ModelError:
    lists = {"missing from it": missing, "not in the model": unexpected, "different": misfits}
    parts = [f"{label}: {text}" for label, names in lists.items() if (text := some_of(list(names), 5))]
    return ModelError(f"{where} does not fit the model; {'; '.join(parts)}", remedy)


def _mismatch(
    file: Path, missing: list[str], unexpected: list[str], misfits: list[str], tensors: Mapping[str, Any]
) -> ModelError:
    def with_shapes(names: list[str]) -> list[str]:
        shown: dict[str, Any] = {name: tensors.get(name) for name in names if not is_counter(name)}
        return [f"{name} {list(value.shape)}" if _has_shape(value) else name for name, value in shown.items()]

    return mismatch(file, with_shapes(missing), with_shapes(unexpected), misfits, _REMEDY)


def _has_shape(value: Any) -> Any:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def _misfit(name: str, saved: Any, own: Any) -> str | None:
    if not _has_shape(own) or not isinstance(saved, torch.Tensor):
        return None
    if saved.is_meta:
        return f"{name} was saved without its values"
    # Buffers are left to their module: observers, for one, resize theirs as they load.
    if isinstance(own, torch.nn.Parameter) and saved.shape != own.shape:
        return f"{name} is {list(saved.shape)} in the checkpoint and {list(own.shape)} in the model"
    # Integers and 8-bit floats would be copied in without their scales.
    if own.is_floating_point() and (not saved.is_floating_point() or saved.element_size() == 1):
        is_mask = not isinstance(own, torch.nn.Parameter) and saved.dtype in (torch.bool, torch.uint8)
        return None if is_mask else f"{name} is {saved.dtype} in the checkpoint and {own.dtype} in the model"
    return None


def _share_tied(state: dict[str, Any], own: State, file: Path) -> None:
    """safetensors keeps one name of a tied weight. Where several are kept, they have to agree."""
    groups = defaultdict(list)
    for name, tensor in own.items():
        if _has_shape(tensor) and tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta:
            groups[tensor.data_ptr(), tensor.shape, tensor.stride()].append(name)
    for names in groups.values():
        saved = [name for name in names if isinstance(state.get(name), torch.Tensor)]
        for name in names if saved else ():
            first = state[saved[0]]
            if state.setdefault(name, first) is not first and not torch.equal(state[name], first):
                raise ModelError(
                    f"The model ties {saved[0]} to {name}, but {file} has different values for them",
                    "Build the model with these weights untied, as it was trained.",
                )
