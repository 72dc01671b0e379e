"""Recordings to waveforms or spectrograms."""

import io
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.convert.data.batches.batching import Padding
from pipeline.convert.data.conforming import for_inputs
from pipeline.convert.data.layout import Layout
from pipeline.convert.data.readers.reading import unreadable
from pipeline.convert.data.records import RawKind, SampleError
from pipeline.core.batches import Arrays
from pipeline.core.errors import import_extra

MAX_SECONDS = 60  # of one recording; the rest is not read
_MADE_UP_SECONDS = 10

# libsndfile reads what is left of a cut-off WAV file, and only notes this in its log.
_CUT_OFF = re.compile(r"^data *: (\d+) \(should be \d+\)", re.MULTILINE)
_UNKNOWN_LENGTH = 0x7F000000  # programs that write to a pipe declare this many bytes or more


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

    def encode(self, value: Path | bytes) -> Arrays:
        return for_inputs(self._products(self._wave(value)), self._layout, stretches=True)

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
        masked = any(spec.name == "attention_mask" for spec in self._layout.signature.inputs)
        return self._extractor(
            wave, sampling_rate=self._rate, return_attention_mask=masked, return_tensors="np"
        )

    def padding(self) -> Padding:
        specs = self._layout.signature.inputs
        is_masked = any(spec.name == "attention_mask" for spec in specs) and len(self._spec.shape) == 2
        return Padding({spec.name: 0 for spec in specs} if is_masked else {})

    def _wave(self, value: Path | bytes) -> np.ndarray:
        soundfile = import_extra("soundfile", "hub", "Reading audio")
        try:
            with soundfile.SoundFile(io.BytesIO(value) if isinstance(value, bytes) else value) as sound:
                if (short := _CUT_OFF.search(sound.extra_info)) and int(short[1]) < _UNKNOWN_LENGTH:
                    raise unreadable(value, EOFError("it is shorter than its header says"))
                rate = sound.samplerate
                wave = sound.read(MAX_SECONDS * rate, dtype="float32", always_2d=True).mean(axis=1)
        except soundfile.SoundFileError as error:
            raise unreadable(value, error) from None
        if rate != self._rate:
            wave = import_extra("soxr", "hub", "Resampling audio").resample(wave, rate, self._rate)
        if not wave.size:
            raise SampleError("the recording has no sound", "Remove it.")
        return wave
