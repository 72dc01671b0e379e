"""How far a decoder can count, with rotary frequencies that stay the same all the way.

Some models change them once a text passes a length. The keys in the cache then have the old ones, so a graph
stops short of that length.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import nn

_CHANGING = ("dynamic", "longrope")


def longest_text(config: Any) -> int | None:
    """In tokens, if the model has a limit."""
    rotary = getattr(config, "rope_parameters", None) or {}
    kinds = [
        rotary,
        *(own for own in rotary.values() if isinstance(own, Mapping)),
    ]  # one for each type of layer
    limits = [
        kind.get("original_max_position_embeddings") for kind in kinds if kind.get("rope_type") == "longrope"
    ]
    limits.append(getattr(config, "max_position_embeddings", None))
    return min((limit for limit in limits if limit and limit > 0), default=None)


@contextmanager
def steady_frequencies(module: nn.Module) -> Iterator[None]:
    """Leaves out the test of the length, which a trace cannot follow and `longest_text` makes needless."""

    def steady(kind: Any) -> Any:
        if isinstance(kind, Mapping):
            return {layer_type: steady(own) for layer_type, own in kind.items()}
        return "default" if kind in _CHANGING else kind

    with ExitStack() as patches:
        for layer in module.modules():
            if kind := vars(layer).get("rope_type"):
                patches.enter_context(mock.patch.object(layer, "rope_type", steady(kind)))
        yield
