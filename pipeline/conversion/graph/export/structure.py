"""Everything about a module but the values of its weights: what decides the graph that it traces to."""

import enum
import functools
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.checkpoint.module.holdings import held_by, shared_data
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.user_errors import is_users
from pipeline.scheduler.usercode.importing import without_code_folders

_MAX_DEPTH = 8
_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, PurePath, range, slice, np.generic)
_UNREAD_BY_FORWARD = frozenset(
    {
        *(name for name in vars(nn.Module()) if "forward" not in name and name != "training"),
        *private_api.RECURRENT_WEIGHT_LISTS,
        *("name_or_path", "_name_or_path", "transformers_version", "generation_config", "_is_hf_initialized"),
        *("_weight_conversions", "id2label", "label2id", "pretrained_cfg", "default_cfg"),
    }
)


def weights_of(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    """Parameters and buffers, saved or not, with a tied one under each of its names."""
    return {
        **dict(module.named_parameters(recurse=recurse, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=recurse, remove_duplicate=False)),
    }


def shaped_by_loading(module: nn.Module) -> str | None:
    """Why loading a checkpoint may change more of this module than its tensors, if it may."""
    for path, layer in module.named_modules():
        code = private_api.code_run_by_loading(layer)
        if any(not inspect.isfunction(one) or is_users(one.__code__.co_filename) for one in code):
            return f"{path} runs its own code as it loads"
        if type(layer).__module__.startswith("torch.ao") or isinstance(layer, torch.jit.ScriptModule):
            return f"{path} is quantized or scripted"
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            return f"{path} takes its shape from the checkpoint"
    return None


def structure_of(network: Network) -> dict[str, str]:
    """A digest for each layer: its class, its attributes, and its weights' shapes and ties."""
    first_names: dict[int, str] = {}
    for name, tensor in weights_of(network).items():
        first_names.setdefault(tensor.data_ptr(), name)
    # Layers are known by their path, and no output depends on what is unsaved.
    known = {id(layer): path for path, layer in network.named_modules()}
    known |= {id(tensor): "unsaved" for tensor in network.unsaved().values()}
    digests = {}
    for path, layer in network.named_modules(remove_duplicate=False):
        weights = [
            (name, weight.shape, weight.dtype, weight.numel() and first_names[weight.data_ptr()])
            for name, weight in weights_of(layer, recurse=False).items()
        ]
        attributes = _described(vars(layer), known, _MAX_DEPTH) if layer is not network else None
        digests[path] = _text_digest((type(layer).__qualname__, weights, attributes))
    shared = _described(shared_data(map(type, network.modules())), known, _MAX_DEPTH)
    return digests | {
        "the order of its layers": _text_digest(list(digests)),
        "a global or class attribute": _text_digest(shared),
    }


def _text_digest(description: Any) -> str:
    return hashlib.sha256(without_code_folders(repr(description)).encode()).hexdigest()


def _described(value: Any, known: Mapping[int, str], depth: int) -> Any:
    if id(value) in known or isinstance(value, (*_PLAIN, torch.dtype, torch.device)):
        return known.get(id(value), repr(value))
    if isinstance(value, Tensor | np.ndarray):
        return _digest(value)
    if not depth or inspect.isclass(value) or inspect.ismodule(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    describe = functools.partial(_described, known=known, depth=depth - 1)
    if isinstance(value, Mapping):
        # Hooks are kept under numbers that count up for as long as the process lives.
        return [
            (str(key), describe(list(item.values()) if str(key).endswith("_hooks") else item))
            for key, item in sorted(value.items(), key=lambda pair: str(pair[0]))
            if key not in _UNREAD_BY_FORWARD
        ]
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item)) for item in value)
    named = value if inspect.isroutine(value) else type(value)
    return getattr(named, "__qualname__", ""), describe(held_by(value))


def _digest(array: Tensor | np.ndarray) -> str:
    if isinstance(array, Tensor):
        data = array.detach().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
    else:
        data = array
    return f"{array.dtype}{tuple(array.shape)} {hashlib.sha256(data.tobytes()).hexdigest()}"
