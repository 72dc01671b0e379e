"""What a transformers model takes, read from its class and its tokenizer or processor."""

import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from pipeline.conversion.checkpoint.description import (
    BATCH,
    DEFAULT_BATCH,
    SAMPLES,
    SEQUENCE,
    Description,
    Overrides,
)
from pipeline.conversion.checkpoint.detection.image_inputs import detector_inputs, is_detector
from pipeline.conversion.checkpoint.formats import sentence_embedding
from pipeline.conversion.checkpoint.formats.transformers_folder import (
    library,
    model_class,
    read_config,
    submodule_path,
)
from pipeline.conversion.checkpoint.locating import read_json, refuse_placeholder
from pipeline.conversion.checkpoint.module.end_tokens import end_token_read_by
from pipeline.conversion.checkpoint.module.network import find_submodule
from pipeline.conversion.checkpoint.source import PROCESSOR_FILES, Source
from pipeline.conversion.checkpoint.tokenizer_files import open_tokenizer
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, TensorSpec
from pipeline.runtime.preprocess.settings import ProcessorSettings, TextSettings

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")

# For models where one sample is already a lot of work, or of output.
_SMALL_BATCH = DimRange(1, 1, 4)
_SCORES_THE_VOCABULARY = ("CausalLM", "MaskedLM", "LMHead", "Generation")
_LARGE_IMAGE_PIXELS = 512 * 512
_LONGEST_DEFAULT_SEQUENCE = 512


def describe(source: Source, overrides: Overrides, folder: Path) -> Description:
    """Saves the tokenizer or the processor to `folder`."""
    config = read_config(source)
    cls = model_class(source, config)
    if submodule := source.loading.submodule:
        with torch.device("meta"):
            whole = cls(config)
        cls = type(find_submodule(whole, submodule_path(whole, submodule)))
    parameters = list(inspect.signature(cls.forward).parameters)[1:]
    if "decoder_input_ids" in parameters and not overrides.inputs and "Classification" not in cls.__name__:
        raise ModelError(
            f"{cls.__name__} has an encoder and a decoder, which run separately",
            "Set `submodule: encoder`, or give `inputs:` for one pass through both.",
        )
    labels = _labels(config) if not submodule and not sentence_embedding.is_present(source.folder) else None
    match parameters[0]:
        case "input_ids":
            is_heavy = any(part in cls.__name__ for part in _SCORES_THE_VOCABULARY)
            found = text(source, overrides, config, cls.forward, folder, is_heavy)
            if not overrides.inputs or "input_ids" in overrides.inputs:
                found = _with_end_token(found, end_token_read_by(cls, config))
        case "pixel_values":
            found = image(source, overrides, config, folder, cls if is_detector(cls) else None)
        case "input_values" | "input_features":
            found = audio(source, parameters[0], folder)
        case _:
            found = Description()
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", None)
    ranges = {"decoder_input_ids": (0, vocabulary - 1)} if vocabulary else {}
    return replace(found, labels=labels, ranges=ranges)


def has_tokenizer(folder: Path) -> bool:
    return _has(folder, _TOKENIZER_FILES)


def load_tokenizer(origin: Path, trusted: bool) -> Any:
    if not has_tokenizer(origin):
        raise ModelError(f"{origin} has no tokenizer", "Save one there with `tokenizer.save_pretrained`.")
    _refuse_broken(origin, ("tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model"))
    tokenizer = open_tokenizer(origin, trusted)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def save_tokenizer(origin: Path, folder: Path, trusted: bool = False, longest: int | None = None) -> Any:
    tokenizer = load_tokenizer(origin, trusted)
    tokenizer.model_max_length = longest or tokenizer.model_max_length
    _drop_training_lengths(tokenizer)
    tokenizer.save_pretrained(folder)
    # It notes where it was read from, which is no part of the result.
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_text())
    kept = {key: value for key, value in settings.items() if str(origin) not in str(value)}
    file.write_text(json.dumps(kept, indent=2, sort_keys=True))
    return tokenizer


def _drop_training_lengths(tokenizer: Any) -> None:
    """MiniLM's file pads and cuts each text to 128. transformers ignores that, and other readers do not."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return
    if backend.padding and backend.padding["length"]:
        backend.enable_padding(**backend.padding | {"length": None})
    if backend.truncation and tokenizer.model_max_length < 2**31:  # a larger one stands for none
        backend.enable_truncation(**backend.truncation | {"max_length": tokenizer.model_max_length})


def text(
    source: Source, overrides: Overrides, config: Any, method: Any, folder: Path, is_heavy: bool = False
) -> Description:
    """`method` is what takes the tokens. A heavy model gets small sizes by default."""
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    # Models like RoBERTa keep two positions for padding, and count them.
    longest = positions - 2 if positions % 64 == 2 else max(positions, 0)
    limits = {SEQUENCE: longest} if longest else {}
    longest = min(longest or _LONGEST_DEFAULT_SEQUENCE, _LONGEST_DEFAULT_SEQUENCE)
    names, preprocess = ["input_ids", "attention_mask"], None
    if overrides.tokenizer or _has(source.folder, _TOKENIZER_FILES):
        origin, trusted = overrides.tokenizer or source.folder, source.loading.trust_remote_code
        tokenizer = save_tokenizer(origin, folder, trusted, sentence_embedding.longest_text(source.folder))
        names, longest = tokenizer.model_input_names, min(longest, tokenizer.model_max_length)
        preprocess = sentence_embedding.text_settings(source.folder)
    if (skipped := sentence_embedding.unpooled_tokens(source)) and overrides.tokenizer:
        raise ModelError(
            "The model leaves its prompt out of the embedding, and only its own tokenizer tells its length",
            "Remove `preprocess.tokenizer`.",
        )
    ranges = {
        "input_ids": (0, config.vocab_size - 1),
        "attention_mask": (1, 1),
        "token_type_ids": (0, max(getattr(config, "type_vocab_size", 1) - 1, 0)),
    }
    taken = [name for name in ranges if name in names and name in inspect.signature(method).parameters]
    if is_heavy:
        longest = min(longest, 128)
    return Description(
        inputs=tuple(TensorSpec(name, "int64", (BATCH, SEQUENCE), ranges[name]) for name in taken),
        dims={
            BATCH: _SMALL_BATCH if is_heavy else DEFAULT_BATCH,
            SEQUENCE: DimRange(min(1 + skipped, longest, 128), min(longest, 128), longest),
        },
        limits=limits,
        preprocess=preprocess,
    )


def image_processor(source: Source) -> Any | None:
    if not _has(source.folder, PROCESSOR_FILES):
        return None
    _refuse_broken(source.folder, PROCESSOR_FILES)
    trusted = source.loading.trust_remote_code
    return library().AutoImageProcessor.from_pretrained(source.folder, trust_remote_code=trusted)


def image(
    source: Source, overrides: Overrides, config: Any, folder: Path, detector: Any = None
) -> Description:
    """`detector` is the model's class, if it is one."""
    if (processor := image_processor(source)) is None:
        size = overrides.image_size or getattr(config, "image_size", None)
        if size is None:
            return Description()
        shape = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        return Description((TensorSpec("pixel_values", "float32", (BATCH, *shape)),))
    if given := overrides.preprocess:
        processor.image_mean = given.mean or processor.image_mean
        processor.image_std = given.std or processor.image_std
    shape = _image_shape(processor, 64, 64)
    if len(shape) != 3:
        raise ModelError(
            f"{type(processor).__name__} makes {list(shape)} of an image, and not channels, height and width",
            "Set `architecture:` and `inputs:`, and give the data as arrays.",
        )
    given_sides = [side for spec in overrides.specs()[:1] for side in spec.shape[2:]]
    is_fixed = overrides.image_size or (given_sides and all(isinstance(side, int) for side in given_sides))
    if detector and not is_fixed:
        inputs, sides = detector_inputs(detector, processor)
        processor.save_pretrained(folder)
        return Description(inputs, {BATCH: _default_batch(shape), **sides}, preprocess=ProcessorSettings())
    # The graph gets one image size, so a processor that keeps the aspect ratio is told to squash instead.
    if overrides.image_size or shape != _image_shape(processor, 64, 96):
        height, width = overrides.image_size or shape[1:]
        exact = {"height": height, "width": width}
        by_edge = hasattr(processor, "crop_pct") and height == width  # ConvNeXt's takes only this form
        settings = {**processor.to_dict(), "size": {"shortest_edge": height} if by_edge else exact}
        processor = type(processor).from_dict({**settings, "do_center_crop": False})
        shape = _image_shape(processor, 64, 96)
    processor.save_pretrained(folder)
    return Description(
        inputs=(TensorSpec("pixel_values", "float32", (BATCH, *shape)),),
        dims={BATCH: _default_batch(shape)},
        preprocess=ProcessorSettings(),
    )


def _default_batch(shape: tuple[int, ...]) -> DimRange:
    return _SMALL_BATCH if shape[1] * shape[2] > _LARGE_IMAGE_PIXELS else DEFAULT_BATCH


def _image_shape(processor: Any, height: int, width: int) -> tuple[int, ...]:
    picture = np.zeros((height, width, 3), np.uint8)
    return tuple(processor(picture, return_tensors="np")["pixel_values"].shape[1:])


def audio(source: Source, name: str, folder: Path) -> Description:
    if not _has(source.folder, PROCESSOR_FILES):
        return Description()
    trusted = source.loading.trust_remote_code
    _refuse_broken(source.folder, PROCESSOR_FILES)
    extractor = library().AutoFeatureExtractor.from_pretrained(source.folder, trust_remote_code=trusted)
    extractor.save_pretrained(folder)
    rate = extractor.sampling_rate
    short, usual, long = (
        extractor(np.zeros(int(seconds * rate), np.float32), sampling_rate=rate, return_tensors="np")
        for seconds in (0.5, 5, 15)
    )
    inputs, dims = [], {BATCH: _SMALL_BATCH}
    for key in (name, "attention_mask"):
        if key not in usual:
            continue
        shape: list[int | str] = [BATCH]
        for sizes in zip(short[key].shape[1:], usual[key].shape[1:], long[key].shape[1:], strict=True):
            shape.append(sizes[0] if sizes[0] == sizes[2] else SAMPLES)
            dims.update({SAMPLES: DimRange(*sizes)} if sizes[0] != sizes[2] else {})
        is_mask = key != name
        inputs.append(
            TensorSpec(key, "int64" if is_mask else "float32", tuple(shape), (1, 1) if is_mask else None)
        )
    return Description(tuple(inputs), dims, preprocess=ProcessorSettings())


def _with_end_token(found: Description, end_token: int | None) -> Description:
    if end_token is None or not isinstance(found.preprocess, TextSettings):
        return found
    settings = msgspec.structs.replace(found.preprocess, end_token_id=end_token, counts_end_tokens=True)
    return replace(found, preprocess=settings)


def _labels(config: Any) -> list[str] | None:
    by_index = {int(index): str(label) for index, label in (config.id2label or {}).items()}
    labels = [by_index.get(index, "") for index in range(len(by_index))]
    return None if all(label.startswith("LABEL_") for label in labels) else labels


def _refuse_broken(folder: Path, patterns: tuple[str, ...]) -> None:
    """transformers' own errors do not say which file it could not read."""
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        if file.suffix == ".json":
            read_json(file)
        else:
            refuse_placeholder(file)


def _has(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
