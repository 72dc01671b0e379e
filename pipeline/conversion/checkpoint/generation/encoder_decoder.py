"""What the three graphs of an encoder-decoder take, found by running one token through a hollow model."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pipeline.conversion.checkpoint.description import BATCH, SEQUENCE, Overrides, with_fixed_dims_folded
from pipeline.conversion.checkpoint.formats import sentence_embedding, transformers_inputs
from pipeline.conversion.checkpoint.formats.transformers_folder import library, model_class, read_config
from pipeline.conversion.checkpoint.generation import cache, settings
from pipeline.conversion.checkpoint.generation.sizes import NEW, PAST, PROMPT, encoder_decoder_sizes
from pipeline.conversion.checkpoint.module.user_errors import located
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import Axis, Signature, TensorSpec, dims_in
from pipeline.core.tasks import ENCODER, FIRST_DECODER, STEP_DECODER, EncodeAndGenerate
from pipeline.runtime.generation.settings import decoding_of
from pipeline.runtime.preprocess.settings import ProcessorSettings, TextSettings, save_settings

_PROBED_TOKENS = 3
_OTHER_WAYS = "Set `submodule: encoder`, or give `inputs:` for one pass through both."


def task_of(source: Source, overrides: Overrides) -> EncodeAndGenerate | None:
    """Of a transformers folder. Without `task`, a zoo that names a part or the inputs asks for one pass."""
    is_asked = bool(source.loading.task)
    if not is_asked and (
        source.loading.submodule or overrides.inputs or sentence_embedding.is_present(source.folder)
    ):
        return None
    cls = model_class(source, read_config(source))
    if "decoder_input_ids" not in inspect.signature(cls.forward).parameters:
        return None
    if not issubclass(cls, library().GenerationMixin):
        if not is_asked:
            return None
        raise ModelError(
            f"{source.folder / CONFIG_FILE} names {cls.__name__}, which has no head that generates text",
            "Remove `task`, or save the model as one for conditional generation.",
        )
    if overrides.inputs or source.loading.submodule:
        raise ModelError(
            "An encoder-decoder that generates is converted whole, and has its own inputs",
            "Remove `inputs` and `submodule`, and set sizes with `dims`. Or remove `task`, for one pass.",
        )
    config = settings.read_settings(source).to_dict()
    if isinstance(language := config.get("language"), str):  # fine-tunes name it, as in "hindi"
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        config["language"] = TO_LANGUAGE_CODE.get(language.lower(), language)
    return EncodeAndGenerate(decoding_of(config, has_encoder=True))


def describe(source: Source, overrides: Overrides, folder: Path) -> dict[str, Signature]:
    """Saves the tokenizer, the processor if there is one, and the generation settings to `folder`."""
    folder.mkdir(parents=True)
    config = read_config(source)
    module = cache.hollow(model_class(source, config), config)
    origin = overrides.tokenizer or source.folder
    tokenizer = transformers_inputs.save_tokenizer(origin, folder, source.loading.trust_remote_code)
    settings.save_settings(settings.read_settings(source), folder)
    read = _encoder_inputs(source, overrides, module, folder)
    is_text = read[0].name == "input_ids"
    states, logits, kept = _one_token(module, read)
    if is_text and states.shape[1] != _PROBED_TOKENS:
        raise ModelError(f"{type(module).__name__} does not encode each token as one vector", _OTHER_WAYS)
    length: Axis = PROMPT if is_text else states.shape[1]

    tokens = TensorSpec("input_ids", "int64", (BATCH, NEW), (0, logits.shape[-1] - 1))
    encoded = TensorSpec("encoder_hidden_states", "float32", (BATCH, length, states.shape[2]))
    masks = [replace(spec, name="encoder_attention_mask") for spec in read[1:]]
    pasts = _past_inputs(module, kept, states.shape[1], length)
    inputs = {
        ENCODER: read,
        FIRST_DECODER: (tokens, encoded, *masks),
        STEP_DECODER: (replace(tokens, shape=(BATCH, 1)), *masks, *pasts),
    }
    limits = {SEQUENCE: _positions(module.get_decoder().config, "max_target_positions")}
    if is_text:
        limits[PROMPT] = _positions(module.get_encoder().config, "max_encoder_position_embeddings")
    sizes = encoder_decoder_sizes(overrides, limits, tokenizer.model_max_length)
    return {
        graph: with_fixed_dims_folded(specs, [{dim: sizes[dim] for dim in _dims_of(specs)}])
        for graph, specs in inputs.items()
    }


def _encoder_inputs(
    source: Source, overrides: Overrides, module: Any, folder: Path
) -> tuple[TensorSpec, ...]:
    """The data, and then its mask if it is a text."""
    name, encoder = module.main_input_name, module.get_encoder()
    if overrides.shapes_images and name != "pixel_values":
        raise ModelError(f"{type(module).__name__} takes no images", "Remove the image keys of `preprocess`.")
    if name == "input_ids":
        save_settings(TextSettings(), folder)
        return (
            TensorSpec(name, "int64", (BATCH, PROMPT), (0, encoder.config.vocab_size - 1)),
            TensorSpec("attention_mask", "int64", (BATCH, PROMPT), (1, 1)),
        )
    if name == "pixel_values":
        found = transformers_inputs.image(source, overrides, encoder.config, folder)
    else:
        found = transformers_inputs.audio(source, name, folder)
    if not found.preprocess:
        raise ModelError(
            f"{source.folder} has no processor to make the {name} that {type(module).__name__} takes",
            "Save one there with `processor.save_pretrained`.",
        )
    if dims_in(found.inputs[0].shape[1:]):
        raise ModelError(
            f"{type(module).__name__} reads recordings of any length, and generating from recordings needs "
            "a model that pads them to one",
            _OTHER_WAYS,
        )
    save_settings(ProcessorSettings("pil") if name == "pixel_values" else found.preprocess, folder)
    return found.inputs[:1]


def _one_token(module: Any, specs: tuple[TensorSpec, ...]) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """The encoder's states, the logits and the cache. No field of a config gives their shapes in general."""
    sizes = {BATCH: 1, PROMPT: _PROBED_TOKENS}
    inputs = {s.name: torch.ones(s.shape_with(sizes), dtype=getattr(torch, s.dtype)) for s in specs}
    try:
        with torch.no_grad():
            result = module(**inputs, decoder_input_ids=torch.ones((1, 1), dtype=torch.int64), use_cache=True)
        return result.encoder_last_hidden_state, result.logits, cache.cache_in(result)
    except Exception as error:
        raise ModelError(
            f"{type(module).__name__} does not run on {', '.join(inputs)} and a token: {located(error)}",
            _OTHER_WAYS,
        ) from error


def _past_inputs(module: Any, kept: Any, probed: int, length: Axis) -> list[TensorSpec]:
    """Layer by layer, its own keys and values and then those of the encoder's states."""
    refusal = ModelError(
        f"{type(module).__name__} does not keep one key and one value for each token and layer", _OTHER_WAYS
    )
    if type(kept) is not library().EncoderDecoderCache:
        raise refusal
    specs = []
    for kind, part, count, axis in (
        ("decoder", kept.self_attention_cache, 1, PAST),
        ("encoder", kept.cross_attention_cache, probed, length),
    ):
        cache.require_keys_and_values(part, type(module))
        for name, tensor in cache.flattened(part, "past_key_values", kind).items():
            if tensor is None:  # the cache has as many layers as the deeper of the two stacks
                continue
            if tensor.ndim != 4 or tensor.shape[::2] != (1, count):
                raise refusal
            specs.append(TensorSpec(name, "float32", (BATCH, tensor.shape[1], axis, tensor.shape[3])))
    specs.sort(key=lambda spec: int(spec.name.split(".")[1]))
    if not specs or [spec.name.split(".")[2] for spec in specs[::2]] != ["decoder", "encoder"] * (
        len(specs) // 4
    ):
        raise refusal
    return specs


def _positions(config: Any, own_name: str) -> int | None:
    """The most tokens that a stack can take."""
    positions = getattr(config, own_name, None) or getattr(config, "max_position_embeddings", None) or 0
    # Models like RoBERTa keep two positions for padding, and count them.
    return positions - 2 if positions % 64 == 2 else max(positions, 0) or None


def _dims_of(specs: tuple[TensorSpec, ...]) -> list[str]:
    return dims_in(axis for spec in specs for axis in spec.shape)
