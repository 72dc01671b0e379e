"""Recordings to waveforms or spectrograms."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import SampleError, import_extra
from pipeline.runtime.media import read_recording, resampled
from pipeline.runtime.preprocess.conforming import for_inputs
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.raw import WIDEN, Asked, RawKind
from pipeline.runtime.preprocess.stacking import Padding

MAX_SECONDS = 60  # of one recording; the rest is not read
_MADE_UP_SECONDS = 10


class AudioPreprocessor:
    """Mono at `sample_rate`, then through the transformers feature extractor in `folder`, if there is one."""

    takes: RawKind = "audio"

    def __init__(self, sample_rate: int, layout: Layout, folder: Path | None = None) -> None:
        self._rate = sample_rate
        self._layout = layout
        self._folder = folder
        self._spec = layout.signature.inputs[0]

    @cached_property
    def _extractor(self) -> Any:
        transformers = import_extra("transformers", "hub", "Preprocessing this model's audio")
        return transformers.AutoFeatureExtractor.from_pretrained(self._folder, trust_remote_code=False)

    def is_raw(self, value: Any) -> bool:
        return isinstance(value, Path | bytes)

    def encode(self, value: Path | bytes | np.ndarray, asked: Asked | None = None) -> Arrays:
        if isinstance(value, np.ndarray):
            own_rate = (asked and asked.sample_rate) or self._rate
            wave = resampled(value.astype(np.float32), own_rate, self._rate)
        else:
            wave = read_recording(value, self._rate, None if asked else MAX_SECONDS)
        if asked and len(self._spec.shape) == 2:
            self._require_length(len(wave), asked)
        return for_inputs(self._products(wave), self._layout, stretches=True)

    def _require_length(self, length: int, asked: Asked) -> None:
        allowed = self._layout.axis_range(self._spec, -1)
        lasts = f"it lasts {length / self._rate:.4g} seconds, and the release takes"
        if length > allowed.max and not asked.may_cut:
            raise SampleError(f"{lasts} at most {allowed.max / self._rate:.4g}", WIDEN)
        # PyTorch would take it as it is, and with no mask the added silence changes the answer.
        if length < allowed.min < allowed.max and not self._is_masked:
            raise SampleError(
                f"{lasts} at least {allowed.min / self._rate:.4g}",
                "Add silence to it, or lower the `min` in `dims` and run again.",
            )

    @property
    def _is_masked(self) -> bool:
        return any(spec.name == "attention_mask" for spec in self._layout.signature.inputs)

    def made_up(self, sizes: Mapping[str, int], generator: np.random.Generator) -> Arrays:
        """Chords over noise, from a whisper to full scale."""
        is_wave = self._folder is None or len(self._spec.shape) == 2
        length = self._spec.shape_with(sizes)[-1] if is_wave else _MADE_UP_SECONDS * self._rate
        pitches = generator.uniform(0, 0.5**0.5, (4, 1)) ** 2  # in cycles a sample, and mostly low
        wave = np.sin(2 * np.pi * pitches * np.arange(length)).sum(axis=0)
        wave += generator.normal(0, generator.uniform(0.01, 1), length)
        wave *= min(10 ** generator.uniform(-2, 0.5), 1) / np.abs(wave).max()
        products = self._products(wave.astype(np.float32))
        return for_inputs(products, self._layout.of_inputs(products), stretches=True)

    def _products(self, wave: np.ndarray) -> Mapping[str, Any]:
        if len(self._spec.shape) == 2:  # Cut first, since the extractor normalizes what it is given.
            wave = wave[: self._layout.axis_range(self._spec, -1).max]
        if self._folder is None:
            return {"wave": wave[None], "attention_mask": np.ones((1, len(wave)), np.int64)}
        return self._extractor(
            wave, sampling_rate=self._rate, return_attention_mask=self._is_masked, return_tensors="np"
        )

    def padding(self) -> Padding:
        specs = self._layout.signature.inputs
        is_masked = self._is_masked and len(self._spec.shape) == 2
        return Padding({spec.name: 0 for spec in specs} if is_masked else {})
