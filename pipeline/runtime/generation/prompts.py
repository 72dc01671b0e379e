"""From what a caller gives to what the first graph takes. Nothing is ever cut to fit."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError, SampleError
from pipeline.core.signature import Signature, range_of
from pipeline.runtime.generation.options import Options
from pipeline.runtime.generation.processor import Processor
from pipeline.runtime.generation.text import Tokenizer
from pipeline.runtime.media import read_image, read_recording, resampled


def is_one_prompt(given: Any) -> bool:
    """A list is several prompts, unless it holds the messages or the tokens of one."""
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], Mapping | int | np.integer)
    if isinstance(given, np.ndarray):
        return given.dtype.kind not in "UOT" or not given.ndim
    return isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable)


def listed(given: Any) -> list[Any]:
    return [given] if is_one_prompt(given) else list(given)


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class Reader:
    """Reads prompts with the files in a release's `assets/preprocess/`."""

    def __init__(self, folder: Path, first: Signature) -> None:
        self._folder, self._signature = folder, first
        self._specs = {spec.name: spec for spec in first.inputs}
        self.takes_text = "input_ids" in self._specs
        is_image = "pixel_values" in self._specs
        self._processor = Processor(folder, "AutoImageProcessor" if is_image else "AutoFeatureExtractor")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    def tokens(self, prompt: Any, options: Options) -> list[int]:
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt)
        elif is_conversation(prompt):
            tokens = self.tokenizer.encode_chat(prompt, options.get("template_args") or {})
        else:
            tokens = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
            if not isinstance(tokens, list | tuple) or not all(
                isinstance(t, int | np.integer) for t in tokens
            ):
                raise SampleError(
                    "the model does not take it", "Give a text, a list of messages or a list of token ids."
                )
        if not tokens:
            raise SampleError("it has no tokens", "Give a text that is not empty.")
        _, last = self._specs["input_ids"].value_range or (0, np.inf)
        if unknown := [token for token in tokens if not 0 <= token <= last]:
            raise SampleError(f"the model has no token {unknown[0]}", "Use the model's own tokenizer.")
        return list(map(int, tokens))

    def encoder_inputs(self, prompt: Any, options: Options) -> Arrays:
        """With a batch axis of size 1."""
        if self.takes_text:
            tokens = np.array([self.tokens(prompt, options)])
            made = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
            if tokens.size > (most := self._largest(1)):
                raise SampleError(
                    f"it has {tokens.size} tokens, and the release takes at most {most}",
                    "Split it, or widen `dims` and run again.",
                )
        elif "pixel_values" in self._specs:
            made = self._image(_raw(prompt))
        else:
            made = self._recording(_raw(prompt), options.get("sample_rate"))
        return {name: np.asarray(made[name], spec.dtype) for name, spec in self._specs.items()}

    def batched(self, rows: Sequence[Arrays], pad_token: int) -> Arrays:
        """Texts are padded on the right, where a mask hides that. Other rows must have one shape."""
        if self.pads:
            shortest = range_of(self._specs["input_ids"].shape[1], self._signature.profiles[0]).min
            length = max(shortest, *(row["input_ids"].size for row in rows))
            rows = [
                {
                    name: np.pad(
                        array,
                        ((0, 0), (0, length - array.size)),
                        constant_values=pad_token if name == "input_ids" else 0,
                    )
                    for name, array in row.items()
                }
                for row in rows
            ]
        batch = {name: np.concatenate([row[name] for row in rows]) for name in self._specs}
        for name, spec in self._specs.items():
            if not spec.fits(shape := (_smallest_batch(self._signature), *batch[name].shape[1:])):
                raise ModelError(
                    f"A prompt gives {name} {list(shape)}, and the model takes {list(spec.shape)}"
                )
        self._signature.require_validated(
            {name: (_smallest_batch(self._signature), *array.shape[1:]) for name, array in batch.items()}
        )
        return batch

    @property
    def pads(self) -> bool:
        return self.takes_text and "attention_mask" in self._specs

    def close(self) -> None:
        self._processor.close()

    def _image(self, raw: Any) -> Arrays:
        if isinstance(raw, np.ndarray) and raw.dtype != np.uint8:
            raise SampleError(f"its pixels are {raw.dtype}", "Give them as uint8, from 0 to 255.")
        is_grey = self._specs["pixel_values"].shape[1] == 1
        return self._processor(read_image(raw, "L" if is_grey else "RGB").copy())

    def _recording(self, raw: Any, own_rate: int | None) -> Arrays:
        rate = self._extractor["sampling_rate"]
        if isinstance(raw, Path | bytes):
            wave = read_recording(raw, rate)
        elif (
            isinstance(raw, np.ndarray) and raw.ndim == 1 and raw.dtype.kind == "f" and np.isfinite(raw).all()
        ):
            wave = resampled(raw.astype(np.float32), own_rate or rate, rate)
        else:
            raise SampleError("it is no recording", "Give a file, or a 1-D array of floats from -1 to 1.")
        # An extractor with a window of its own would drop the rest without a word.
        if (most := self._extractor.get("n_samples", len(wave))) < len(wave):
            raise _too_long(len(wave) / rate, most / rate)
        made = self._processor(
            wave, sampling_rate=rate, return_attention_mask="attention_mask" in self._specs
        )
        frames = made[self._signature.inputs[0].name].shape[1]
        if frames > self._largest(1):
            raise _too_long(len(wave) / rate, len(wave) / rate * self._largest(1) / frames)
        return made

    @cached_property
    def _extractor(self) -> dict[str, Any]:
        if not (file := self._folder / "preprocessor_config.json").is_file():
            raise ModelError(f"The release has no {file.name}", "Add it to the checkpoint, and run again.")
        return json.loads(file.read_bytes())

    def _largest(self, axis: int) -> int:
        spec = self._specs.get("input_ids", self._signature.inputs[0])
        return max(range_of(spec.shape[axis], profile).max for profile in self._signature.profiles)


def _smallest_batch(signature: Signature) -> int:
    return range_of(signature.inputs[0].shape[0], signature.profiles[0]).min


def _raw(prompt: Any) -> Any:
    if isinstance(prompt, str | os.PathLike):
        if not os.path.isfile(prompt):  # noqa: PTH113 (Path's raises on a long text)
            raise SampleError(f"there is no file {prompt}", "This model takes a recording or an image.")
        return Path(prompt)
    if isinstance(prompt, bytes | np.ndarray) or hasattr(prompt, "getbands"):
        return prompt
    raise SampleError(f"it is of type {type(prompt).__name__}", "Give a file's path, its bytes or an array.")


def _too_long(seconds: float, most: float) -> SampleError:
    return SampleError(
        f"the recording lasts {seconds:.4g} seconds, and the release takes at most {most:.4g}",
        "Split it into shorter ones.",
    )
