"""Calling a whole encoder-decoder so that only one of its three graphs runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from pipeline.conversion.checkpoint.generation import cache
from pipeline.conversion.checkpoint.module.arguments import Call
from pipeline.core.errors import ModelError
from pipeline.core.tasks import ENCODER, FIRST_DECODER, STEP_DECODER

Tensors = Mapping[str, Tensor]


def call_of(graph: str, outputs: Sequence[str | int] = ()) -> Call:
    if outputs:
        raise ModelError(
            "An encoder-decoder that generates always gives its logits and its cache",
            "Remove `outputs`. To publish the encoder alone, set `submodule: encoder`.",
        )
    return {ENCODER: _encode, FIRST_DECODER: _begin, STEP_DECODER: _step}[graph]


def weights_elsewhere(module: Any, graph: str) -> set[int]:
    """The ids of the weights that the other graphs answer for. A step uses none that the first call skips."""
    every, encoders = (set(map(id, part.parameters())) for part in (module, module.get_encoder()))
    # A decoder reads all the states, and never the encoder's summary of them.
    pooler = {id(weight) for name, weight in module.get_encoder().named_parameters() if "pooler." in name}
    return {ENCODER: (every - encoders) | pooler, FIRST_DECODER: encoders, STEP_DECODER: every}[graph]


def _encode(module: Any, inputs: Tensors) -> dict[str, Tensor]:
    return {"last_hidden_state": module.get_encoder()(**inputs)[0]}


def _begin(module: Any, inputs: Tensors) -> dict[str, Tensor]:
    own, cross, states = DynamicCache(), DynamicCache(), inputs["encoder_hidden_states"]
    logits = _decode(module, inputs, states, EncoderDecoderCache(own, cross))
    present = cache.flattened(own, kind="decoder")
    for name, tensor in cache.flattened(cross, kind="encoder").items():
        # A reshape with -1 leaves a fixed length as a formula, which the graph could not declare.
        present[name] = tensor.reshape(*tensor.shape[:2], states.shape[1], tensor.shape[3])
    return {"logits": logits, **dict(sorted(present.items(), key=lambda item: int(item[0].split(".")[1])))}


def _step(module: Any, inputs: Tensors) -> dict[str, Tensor]:
    own, cross = (_filled(inputs, kind) for kind in ("decoder", "encoder"))
    # With their keys and values in the cache, the encoder's states are asked only for their shape.
    keys = inputs["past_key_values.0.encoder.key"]
    states = keys.new_zeros((keys.shape[0], keys.shape[2], module.get_encoder().config.hidden_size))
    logits = _decode(module, inputs, states, EncoderDecoderCache(own, cross))
    return {"logits": logits, **cache.flattened(own, kind="decoder")}


def _filled(inputs: Tensors, kind: str) -> DynamicCache:
    past = [tensor for name, tensor in inputs.items() if f".{kind}." in name]
    return cache.filled_cache(zip(past[::2], past[1::2], strict=True))


def _decode(module: Any, inputs: Tensors, states: Tensor, kept: EncoderDecoderCache) -> Tensor:
    masks = {"attention_mask": inputs["encoder_attention_mask"]} if "encoder_attention_mask" in inputs else {}
    return module(
        decoder_input_ids=inputs["input_ids"],
        encoder_outputs=BaseModelOutput(last_hidden_state=states),
        use_cache=True,
        **{cache.cache_keyword(type(module)): kept, **masks},
    ).logits
