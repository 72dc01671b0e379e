"""Padding samples to one shape, and stacking them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.runtime.preprocess.layout import Layout


@dataclass(frozen=True)
class Padding:
    """How the model's sequences are padded."""

    values: Mapping[str, float] = field(default_factory=dict)  # by input; empty if the model cannot tell
    is_text: bool = False  # the first and last token mark the ends

    def fit(self, name: str, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Cut or padded at the end of each axis."""
        if array.shape == tuple(shape):
            return array
        cut = array[tuple(slice(size) for size in shape)]
        missing = [(0, size - have) for size, have in zip(shape, cut.shape, strict=True)]
        return np.pad(cut, missing, constant_values=self.values.get(name, 0))


def stack(rows: Sequence[Arrays], layout: Layout) -> Arrays:
    axes = {spec.name: layout.batch_axis(spec) for spec in layout.signature.inputs}
    return {
        name: rows[0][name] if axis is None else np.concatenate([row[name] for row in rows], axis)
        for name, axis in axes.items()
    }
