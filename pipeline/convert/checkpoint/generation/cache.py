"""transformers' cache as plain tensors, and finding out which tensors a model keeps in it."""

import inspect
from collections.abc import Iterable
from typing import Any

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
        for index, layer in enumerate(cache.layers)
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
    layers = cache.layers if type(cache) is DynamicCache else [cache]
    if others := {type(layer) for layer in layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise ModelError(
            f"{cls.__name__} keeps a state between tokens that is not just keys and values "
            f"({', '.join(sorted(other.__name__ for other in others))})",
            ONE_PASS,
        )


def hollow(cls: Any, config: Any) -> Any:
    """A model whose weights are all one zero. Unlike one on the meta device, it can branch on values."""
    with torch.device("meta"):
        module = cls(config)
    for layer in module.modules():
        for name, meta in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            dtype = torch.float32 if meta.is_floating_point() else meta.dtype
            zeros = torch.zeros((), dtype=dtype).expand(meta.shape)
            is_parameter = isinstance(meta, torch.nn.Parameter)
            setattr(layer, name, torch.nn.Parameter(zeros, requires_grad=False) if is_parameter else zeros)
    return module.eval()
