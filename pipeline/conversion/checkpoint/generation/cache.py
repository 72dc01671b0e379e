"""transformers' cache as plain tensors, and finding out which tensors a model keeps in it."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pipeline.core.errors import ModelError

PARTS = ("key", "value")
ONE_PASS = "Remove `task`, to convert it as one pass over the whole text."


class _Layer(DynamicLayer):
    """It keeps every position, and leaves a sliding window to the mask."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.device, self.is_initialized = keys, values, keys.device, True

    def get_seq_length(self) -> int:
        """The library's own asks whether the past is empty, which a trace would take to hold for ever."""
        assert self.keys is not None
        return self.keys.shape[-2]


def filled_cache(layers: Iterable[tuple[Tensor, Tensor]]) -> DynamicCache:
    """Of each layer's keys and values. A call then adds to it one concatenation for each."""
    cache = DynamicCache()
    cache.layers.extend(_Layer(keys, values) for keys, values in layers)
    return cache


def flattened(cache: Any, prefix: str = "present", kind: str = "") -> dict[str, Tensor]:
    """Under names such as `present.0.key`, or with a `kind` `present.0.decoder.key`."""
    return {
        ".".join(filter(None, (prefix, str(index), kind, part))): tensor
        for index, layer in enumerate(_own_layers(cache))
        for part, tensor in zip(PARTS, (layer.keys, layer.values), strict=True)
    }


def cache_keyword(cls: Any) -> str:
    """Under which its forward() takes the cache."""
    return "cache" if "cache" in inspect.signature(cls.forward).parameters else "past_key_values"


def cache_in(result: Any) -> Any:
    return next((value for value in result.values() if isinstance(value, Cache)), None)


def require_keys_and_values(cache: Any, cls: Any) -> None:
    """A subclass holds more, such as a recurrent state, and the graph would silently drop that."""
    if cache is None:
        raise ModelError(f"{cls.__name__} keeps no cache of keys and values", ONE_PASS)
    layers = _own_layers(cache) if type(cache) is DynamicCache else [cache]
    if others := {type(layer) for layer in layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise ModelError(
            f"{cls.__name__} keeps a state between tokens that is not just keys and values "
            f"({', '.join(sorted(other.__name__ for other in others))})",
            ONE_PASS,
        )


def _own_layers(cache: Any) -> list[Any]:
    """A model's last layers may attend to the keys of earlier ones, and keep none."""
    layers = list(cache.layers)
    while layers and type(layers[-1]).__name__ == "DummyLayer":  # by name, as older releases lack the class
        layers.pop()
    return layers


def hollow(cls: Any, config: Any) -> Any:
    """A model whose weights are zeros that take no memory. Unlike one on the meta device, it can branch."""
    with torch.device("meta"):
        module = cls(config)
    # Pages that are only read are never given memory.
    zeros = torch.from_numpy(np.zeros(max(weight.numel() for weight in module.parameters()), np.float32))
    for layer in module.modules():
        for name, meta in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, torch.nn.Parameter(zeros[: meta.numel()].view(meta.shape), False))
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(layer, name, torch.zeros(buffer.shape, dtype=dtype))
    return module.eval()
