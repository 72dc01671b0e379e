"""Driving a model's graphs through the cache: feed these tokens, and get their logits.

Generation, validation and timing all go through it, over PyTorch, an emulated graph, a session or an engine.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pipeline.core.batches import Arrays, Run
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature, TensorSpec, range_of
from pipeline.core.tasks import ENCODER, FIRST_DECODER, ONLY_GRAPH, STEP_DECODER
from pipeline.runtime.runners.array_cache import ArrayCache
from pipeline.runtime.runners.protocol import PAST, Cache, KeepsCache

_NO_PAST = DimRange(0, 0, 0)


class _Call(NamedTuple):
    """The sizes that one profile of a decoder graph takes."""

    graph: str
    batch: DimRange
    past: DimRange
    new: DimRange


@dataclass(frozen=True)
class Generator:
    """The graphs of a decoder or an encoder-decoder, and what runs each. It has no state of its own."""

    signatures: Mapping[str, Signature]
    runs: Mapping[str, Run]

    @property
    def has_encoder(self) -> bool:
        return ENCODER in self.signatures

    @cached_property
    def context(self) -> int:
        """The most tokens that a sequence can be fed, padding included."""
        return max(call.past.max + call.new.max for call in self._calls)

    @cached_property
    def batch(self) -> range:
        """The sizes of a batch that can go all the way."""
        sizes = [call.batch for call in self._calls]
        if encoder := self.signatures.get(ENCODER):
            sizes.append(range_of(encoder.inputs[0].shape[0], encoder.profiles[0]))
        return range(max(size.min for size in sizes), min(size.max for size in sizes) + 1)

    def start(self, source: Arrays | None = None, *, capacity: int | None = None) -> "Sequences":
        """An empty cache. `source` is the encoder's inputs, and `capacity` the most tokens to be fed."""
        return Sequences(self, source, min(capacity or self.context, self.context))

    def next_call(self, batch: int, past: int, waiting: int) -> tuple[str, int]:
        """The graph to call, and how many of the waiting tokens it takes at once."""
        fitting = [
            (call.graph, min(waiting, call.new.max))
            for call in self._calls
            if call.batch.min <= batch <= call.batch.max
            and call.past.min <= past <= call.past.max
            and call.new.min <= waiting
        ]
        if not fitting:
            taken = "; or ".join(
                f"batch {c.batch.min} to {c.batch.max} with {c.new.min} to {c.new.max} tokens "
                f"after {c.past.min} to {c.past.max}"
                for c in self._calls
            )
            raise ModelError(
                f"The model cannot take batch {batch} with {waiting} tokens after {past}. It takes {taken}",
                "Widen `dims` and run again.",
            )
        return max(fitting, key=lambda choice: choice[1])

    @cached_property
    def _calls(self) -> list[_Call]:
        calls = []
        for graph in (FIRST_DECODER, STEP_DECODER) if self.has_encoder else (ONLY_GRAPH,):
            specs = self.signatures[graph].inputs
            batch, new = next(spec.shape for spec in specs if spec.name == "input_ids")
            past = next((spec.shape[2] for spec in specs if _is_own_past(spec)), None)
            for profile in self.signatures[graph].profiles:
                before = _NO_PAST if past is None else range_of(past, profile)
                calls.append(_Call(graph, range_of(batch, profile), before, range_of(new, profile)))
        return calls


class Sequences:
    """One batch on its way through the decoder. `close`, or the end of a `with` block, frees its cache."""

    def __init__(self, generator: Generator, source: Arrays | None, capacity: int) -> None:
        self.length = 0  # the tokens fed so far
        self._generator, self._capacity = generator, capacity
        self._encoded = _encode(generator, source or {}) if generator.has_encoder else {}
        self._takes = {
            graph: [spec for spec in signature.inputs if not spec.name.startswith(PAST)]
            for graph, signature in generator.signatures.items()
        }
        first = generator.runs[FIRST_DECODER if generator.has_encoder else ONLY_GRAPH]
        self._cache: Cache = first.new_cache(capacity) if isinstance(first, KeepsCache) else ArrayCache()

    def feed(
        self, tokens: np.ndarray, mask: np.ndarray | None = None, *, last_only: bool = False
    ) -> np.ndarray:
        """The logits after each of the tokens, [batch, new], or only after the last. `mask` is 0 on padding.

        Tokens that no profile takes at once are fed in pieces.
        """
        batch, count = tokens.shape
        if self.length + count > self._capacity:
            raise ModelError(
                f"{self.length + count} tokens do not fit in a context of {self._capacity}",
                "Use fewer tokens, or widen `dims` and run again.",
            )
        if not self.length:
            self._mask, self._real = (
                np.ones((batch, self._capacity), np.int64),
                np.zeros((batch, 1), np.int64),
            )
        if mask is not None:
            self._mask[:, self.length : self.length + count] = mask
        pieces: list[np.ndarray] = []
        while tokens.shape[1]:
            graph, size = self._generator.next_call(batch, self.length, tokens.shape[1])
            inputs = self._inputs(graph, tokens[:, :size])
            logits = self._cache.extend(self._generator.runs[graph], inputs, last_only=last_only)
            pieces = [logits] if last_only else [*pieces, logits]
            tokens, self.length = tokens[:, size:], self.length + size
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)

    def close(self) -> None:
        self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _inputs(self, graph: str, tokens: np.ndarray) -> Arrays:
        end = self.length + tokens.shape[1]
        real = self._real + self._mask[:, self.length : end].cumsum(axis=1)
        self._real = real[:, -1:]
        known = self._encoded | {
            "input_ids": tokens,
            "attention_mask": self._mask[:, :end],
            "position_ids": np.maximum(real - 1, 0),
            "cache_position": np.arange(self.length, end),
        }
        inputs = {spec.name: np.array(known[spec.name], spec.dtype, order="C") for spec in self._takes[graph]}
        if not self.length:
            for spec in filter(_is_own_past, self._generator.signatures[graph].inputs):
                _, heads, _, width = spec.shape
                inputs[spec.name] = np.zeros((len(tokens), int(heads), 0, int(width)), spec.dtype)
        return inputs


def _is_own_past(spec: TensorSpec) -> bool:
    return spec.name.startswith(PAST) and ".encoder." not in spec.name


def _encode(generator: Generator, source: Arrays) -> Arrays:
    specs = generator.signatures[ENCODER].inputs
    inputs = {spec.name: np.asarray(source[spec.name], spec.dtype, order="C") for spec in specs}
    outputs = generator.runs[ENCODER](inputs)
    encoded = {"encoder_hidden_states": outputs["last_hidden_state"]}
    # An encoder that shortens its input gives the mask of what it made.
    mask = outputs.get("encoder_attention_mask", inputs.get("attention_mask"))
    return encoded if mask is None else encoded | {"encoder_attention_mask": mask}
