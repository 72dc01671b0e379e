"""The preprocessing that a model's `assets/preprocess/` describes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pipeline.samples.audio import AudioPreprocessor
from pipeline.samples.batching import Padding
from pipeline.samples.images import ImagePreprocessor, ImageProcessor
from pipeline.samples.layout import Layout
from pipeline.samples.reading import RawKind
from pipeline.samples.tokens import TextPreprocessor
from pipeline.tensors.batches import Arrays


class Preprocessor(Protocol):
    """Loads its libraries only when it first meets raw data."""

    takes: RawKind

    def is_raw(self, value: Any) -> bool:
        """False for arrays that are the model's inputs already."""

    def encode(self, value: Any) -> Mapping[str, Any]:
        """An array for each input, with a batch axis of size 1."""

    def made_up(self, sizes: Mapping[str, int], generator: np.random.Generator) -> Arrays:
        """As `encode`, of random raw data, for those inputs that it describes."""

    def padding(self) -> Padding: ...


def load_preprocessor(folder: Path, layout: Layout) -> Preprocessor:
    settings = json.loads((folder / "preprocess.json").read_text())
    if settings["kind"] == "text":
        return TextPreprocessor(folder, layout, settings.get("lower_case", False), settings.get("prompt", ""))
    if settings["kind"] == "image":
        return ImagePreprocessor(settings, layout)
    if settings["kind"] == "audio":
        return AudioPreprocessor(settings["sample_rate"], layout)
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    if "sampling_rate" in processor:
        return AudioPreprocessor(processor["sampling_rate"], layout, folder)
    return ImageProcessor(folder, layout)
