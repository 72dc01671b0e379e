"""A decoder as one graph, which takes a prompt with an empty past as well as each later token."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.conversion.checkpoint.description import BATCH, Overrides, with_fixed_dims_folded
from pipeline.conversion.checkpoint.formats import transformers_inputs
from pipeline.conversion.checkpoint.formats.transformers_folder import library, model_class, read_config
from pipeline.conversion.checkpoint.generation import cache, settings
from pipeline.conversion.checkpoint.generation.positions import longest_text, steady_frequencies
from pipeline.conversion.checkpoint.generation.sizes import NEW, PAST, profiles_of
from pipeline.conversion.checkpoint.module.arguments import Call
from pipeline.conversion.checkpoint.module.user_errors import located
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature, TensorSpec, sum_of
from pipeline.core.tasks import Generate
from pipeline.runtime.generation.settings import decoding_of
from pipeline.runtime.preprocess.settings import TextSettings, save_settings

_PAST = "past_key_values"


def task_of(source: Source) -> Generate:
    return Generate(decoding_of(settings.read_settings(source).to_dict(), has_encoder=False))


def describe(source: Source, overrides: Overrides, folder: Path) -> Signature:
    """Saves the tokenizer, its chat template and the generation settings to `folder`."""
    config = read_config(source)
    cls, text = model_class(source, config), config.get_text_config(decoder=True)
    if not issubclass(cls, library().GenerationMixin):
        raise ModelError(
            f"{source.folder / CONFIG_FILE} names {cls.__name__}, which has no head that generates text",
            "Remove `task`, or save the model as one for causal language modelling.",
        )
    if source.loading.submodule:
        raise ModelError("A part of a model cannot generate", "Remove `submodule`, or `task`.")
    if overrides.inputs or overrides.shapes_images:
        raise ModelError(
            "A decoder that generates has its own inputs: tokens, and the cache",
            "Remove `inputs` and the image keys of `preprocess`, and set sizes with `dims`.",
        )
    profiles = profiles_of(overrides, longest_text(text))
    inputs = (
        TensorSpec("input_ids", "int64", (BATCH, NEW), (0, text.vocab_size - 1)),
        TensorSpec("attention_mask", "int64", (BATCH, sum_of([PAST, NEW])), (1, 1)),
        TensorSpec("position_ids", "int64", (BATCH, NEW), (0, profiles[1][PAST].max)),
        *_past_inputs(cls, config),
    )
    origin = overrides.tokenizer or source.folder
    transformers_inputs.save_tokenizer(origin, folder, source.loading.trust_remote_code)
    settings.save_settings(settings.read_settings(source), folder)
    save_settings(TextSettings(), folder)
    return with_fixed_dims_folded(inputs, list(profiles))


def with_cache(module: Any, outputs: Sequence[str | int] = ()) -> Call:
    """Calls the module with the graph's inputs, for the graph's outputs."""
    if outputs:
        raise ModelError(
            "A decoder that generates always gives its logits and its cache", "Remove `outputs`."
        )
    keyword = cache.cache_keyword(type(module))
    # A model that does not take them counts positions along the mask.
    takes_positions = "position_ids" in inspect.signature(type(module).forward).parameters

    def call(module: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        past = [tensor for name, tensor in inputs.items() if name.startswith(_PAST)]
        _require_one_size(inputs, past)
        filled = cache.filled_cache(zip(past[::2], past[1::2], strict=True))
        given = {"position_ids": inputs["position_ids"]} if takes_positions else {}
        with steady_frequencies(module) if torch.compiler.is_exporting() else nullcontext():
            result = module(
                input_ids=inputs["input_ids"],
                attention_mask=inputs["attention_mask"],
                use_cache=True,
                **{keyword: filled, **given},
            )
        return {"logits": result.logits, **cache.flattened(filled)}

    return call


def _require_one_size(inputs: Mapping[str, Tensor], past: list[Tensor]) -> None:
    """From these comparisons the exporter learns that the layers share their dims, and reads each once."""
    (batch, new), length = inputs["input_ids"].shape, past[0].shape[2]
    sizes = [(tensor.shape[::2], (batch, length)) for tensor in past]
    sizes.append((inputs["position_ids"].shape, (batch, new)))
    sizes.append((inputs["attention_mask"].shape, (batch, length + new)))
    if any(tuple(given) != needed for given, needed in sizes):
        raise ValueError("the tokens, their positions, the mask and the past do not have matching sizes")


def _past_inputs(cls: Any, config: Any) -> list[TensorSpec]:
    """What the model puts in its cache for one token. No field of a config says that for every model."""
    token = torch.ones((1, 1), dtype=torch.int64)
    try:
        with torch.no_grad():
            result = cache.hollow(cls, config)(input_ids=token, attention_mask=token, use_cache=True)
    except Exception as error:
        raise ModelError(
            f"{cls.__name__} does not run on tokens alone: {located(error)}", cache.ONE_PASS
        ) from error
    cache.require_keys_and_values(kept := cache.cache_in(result), cls)
    tensors = cache.flattened(kept, _PAST)
    if not tensors or any(t is None or t.ndim != 4 or t.shape[::2] != (1, 1) for t in tensors.values()):
        raise ModelError(
            f"{cls.__name__} does not keep one key and one value for each token and layer", cache.ONE_PASS
        )
    return [TensorSpec(name, "float32", (BATCH, t.shape[1], PAST, t.shape[3])) for name, t in tensors.items()]
