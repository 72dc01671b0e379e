"""Real photographs and sentences that need no download.

The photographs are those that scikit-image bundles; `skimage.data` credits each. The sentences are from the
Python language reference that ships with Python (Python Software Foundation licence).
"""

import random
import re
import zlib
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
import skimage.data

Split = Literal["calibration", "validation"]

_SPLITS = ("calibration", "validation")
_PHOTOGRAPHS = (
    "astronaut", "chelsea", "coffee", "rocket", "stereo_motorcycle", "hubble_deep_field",
    "immunohistochemistry", "camera", "coins", "brick", "grass", "gravel",
)  # fmt: skip


def photos(split: Split) -> Iterator[np.ndarray]:
    """Square crops. The splits take opposite halves of each photograph, and share no pixel."""
    side = _SPLITS.index(split)
    halves = []
    for position, name in enumerate(_PHOTOGRAPHS):
        loaded = getattr(skimage.data, name)()
        photograph = loaded[0] if isinstance(loaded, tuple) else loaded
        halves.append(np.array_split(photograph, 2, axis=1)[(position + side) % 2])
    generator = random.Random(side)
    seen = set()
    for turn in range(1024):
        index = turn % len(halves)
        height, width = halves[index].shape[:2]
        size = generator.randint(min(height, width) // 2, min(height, width))
        top, left = generator.randint(0, height - size), generator.randint(0, width - size)
        if (index, size, top, left) not in seen:
            seen.add((index, size, top, left))
            yield halves[index][top : top + size, left : left + size]


def sentences(split: Split) -> list[str]:
    """Distinct sentences of 4 to 60 words, in a fixed random order. No sentence is in both splits."""
    found = {}
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(topics.values())):
        if not re.search(r">>>|::=|[-=*~]{4}|\|", paragraph):  # code, grammar, headings and tables
            for sentence in re.split(r"(?<=[a-z)\"][.?]) (?=[A-Z])", " ".join(paragraph.split())):
                sentence = re.sub(r"^(\*|\d\.) ", "", sentence).replace("*", "")
                if re.fullmatch(r"[A-Z].*[.?:]", sentence) and 4 <= len(sentence.split()) <= 60:
                    found[sentence.lower()] = sentence
    ordered = sorted(found.values(), key=lambda sentence: zlib.crc32(sentence.encode()))
    return ordered[_SPLITS.index(split) :: 2]
