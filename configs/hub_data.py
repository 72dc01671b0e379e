"""What the hub zoo needs beyond the demo's data: pairs of sentences, and sound."""

import io
from collections.abc import Iterator

import numpy as np
import soundfile
from demo_data import photos, sentences

_RATE = 16_000
# The first three resonances of five vowels, in Hz.
_VOWELS = np.array(
    [(730, 1090, 2440), (530, 1840, 2480), (270, 2290, 3010), (570, 840, 2410), (300, 870, 2240)]
)


def some_photos() -> list[np.ndarray]:
    """Of a list, only the chosen ones are resized, which counts at DETR's 800 pixels."""
    return list(photos("validation"))


def pairs() -> list[tuple[str, str]]:
    """A query of a few words and a sentence. Every other query comes from its sentence."""
    texts = sentences("validation")
    return [(" ".join(texts[i - i % 2].split()[:5]), text) for i, text in enumerate(texts)]


def vowels() -> Iterator[bytes]:
    """WAV files of two seconds of sung vowels. They are synthetic: check a speech model on real speech."""
    time = np.arange(_RATE // 4) / _RATE
    for seed in range(256):
        generator = np.random.default_rng(seed)
        syllables = []
        for resonances in generator.choice(_VOWELS, 8):
            harmonics = generator.uniform(100, 220) * np.arange(1, 33)[:, None]
            loudness = (1 / (1 + ((harmonics - resonances) / 80) ** 2)).sum(axis=1)
            syllables.append(np.hanning(time.size) * (loudness @ np.sin(2 * np.pi * harmonics * time)))
        wave = np.concatenate(syllables)
        wave = 0.5 * wave / np.abs(wave).max() + generator.normal(0, 0.003, wave.size)
        file = io.BytesIO()
        soundfile.write(file, wave, _RATE, format="WAV")
        yield file.getvalue()
