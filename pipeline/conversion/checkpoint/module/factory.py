"""Building a module with the user's factory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.checkpoint.module.holdings import held_by
from pipeline.conversion.checkpoint.module.user_errors import located
from pipeline.core.errors import FleetError, ModelError

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_MODULE_STATE = frozenset(vars(nn.Module()))
_MAX_NESTING = 4
_ARRAY_DTYPES = ("float16", "float32", "float64", "int32", "int64", "bool")


def build(factory: Callable[[], Any]) -> tuple[nn.Module, dict[str, Tensor]]:
    """The module, and the tensors that it draws at random but that no checkpoint could restore.

    Those are outside its state dict: plain attributes, non-persistent buffers, and whatever is kept in a
    Python list, a helper object or a closure.
    """
    module = _call(factory)
    first = dict(_outside_state(module))
    if not first:
        return module, {}
    del module
    module = _call(factory)
    second = dict(_outside_state(module))
    return module, {
        name: second[name] for name in first.keys() & second if not same(first[name], second[name])
    }


def same(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, _PARALLEL) else private_api.compiled_module(module)
    return module if inner is None else unwrapped(inner)


def _call(factory: Callable[[], Any]) -> nn.Module:
    try:
        module = factory()
    except FleetError:
        raise
    except Exception as error:
        raise ModelError(
            f"The factory failed: {located(error)}", "Check `architecture:` and its `args`."
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"The factory returned a {type(module).__name__}", "Return a torch.nn.Module.")
    if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
        raise ModelError("The factory returned a module on the meta device", "Build it on the CPU.")
    module.cpu()
    # In fp32 before the weights come, which would otherwise be rounded.
    narrow = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters())
    return unwrapped(module.float() if narrow else module)


def _outside_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    state = module.state_dict(keep_vars=True).values()
    saved = {_storage(tensor) for tensor in state if _is_plain(tensor)}
    for path, layer in module.named_modules():
        computed = private_api.computed_weights(layer)
        attributes = {name: value for name, value in vars(layer).items() if name not in _MODULE_STATE}
        attributes |= layer.named_buffers(recurse=False, remove_duplicate=False)
        for name, value in attributes.items():
            if name not in computed:
                found = _tensors(f"{path}.{name}".lstrip("."), value, _MAX_NESTING)
                yield from ((where, tensor) for where, tensor in found if _storage(tensor) not in saved)


def _tensors(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if _is_plain(value):
        yield name, value
    elif isinstance(value, np.ndarray):
        if value.dtype.name in _ARRAY_DTYPES:
            yield name, torch.from_numpy(value.astype(value.dtype.name))
    elif depth and not isinstance(value, Tensor):
        entries = value.state_dict(keep_vars=True) if isinstance(value, nn.Module) else value
        entries = entries if isinstance(entries, dict | list | tuple) else held_by(value)
        for key, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
            yield from _tensors(f"{name}.{key}", entry, depth - 1)


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout is torch.strided and not value.is_quantized and not value.is_meta


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
