"""The preprocessing that a model's `assets/preprocess/` describes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.runtime.preprocess.audio import AudioPreprocessor
from pipeline.runtime.preprocess.images import ImagePreprocessor, ImageProcessor
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.raw import Asked, RawKind
from pipeline.runtime.preprocess.settings import (
    AudioSettings,
    ImageSettings,
    PreprocessSettings,
    TextSettings,
)
from pipeline.runtime.preprocess.stacking import Padding
from pipeline.runtime.preprocess.tokens import TextPreprocessor


class Preprocessor(Protocol):
    """Loads its libraries only when it first meets raw data."""

    takes: RawKind

    def is_raw(self, value: Any) -> bool:
        """False for arrays that are the model's inputs already."""

    def encode(self, value: Any, asked: Asked | None = None) -> Mapping[str, Any]:
        """An array for each input, with a batch axis of size 1. Nothing is `asked` in a conversion."""

    def made_up(self, sizes: Mapping[str, int], generator: np.random.Generator) -> Arrays:
        """As `encode`, of random raw data, for those inputs that it describes."""

    def padding(self) -> Padding: ...


def load_preprocessor(settings: PreprocessSettings, folder: Path, layout: Layout) -> Preprocessor:
    match settings:
        case TextSettings():
            return TextPreprocessor(folder, layout, settings)
        case ImageSettings():
            return ImagePreprocessor(layout, settings)
        case AudioSettings():
            return AudioPreprocessor(settings.sample_rate, layout)
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    if "sampling_rate" in processor:
        return AudioPreprocessor(processor["sampling_rate"], layout, folder)
    return ImageProcessor(layout, folder, settings.backend)
