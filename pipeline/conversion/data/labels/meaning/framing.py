"""Where an image's pixels end up in the model's input, after resizing, cropping and padding.

It is measured, by sending gradients through the preprocessing, and so holds for any image processor.
"""

from typing import NamedTuple

import numpy as np

from pipeline.conversion.data.records import SampleError
from pipeline.runtime.preprocess.preprocessing import Preprocessor

_SLACK = 0.02  # of the gradient, which has 256 steps


class Axis(NamedTuple):
    """A side's `own` pixels are resized to `resized`, which lie from `start` in the input's `size`."""

    own: int
    resized: int
    start: int
    size: int

    def moved(self, positions: np.ndarray) -> np.ndarray:
        """Within the part of the input that shows the image."""
        moved = positions * self.resized / self.own + self.start
        return moved.clip(max(self.start, 0), min(self.start + self.resized, self.size))

    def sources(self, length: int) -> np.ndarray:
        """For each pixel of the input, the nearest of `length` that cover the image; -1 in padding."""
        share = (np.arange(self.size) + 0.5 - self.start) / self.resized
        return np.where((share >= 0) & (share < 1), share * length, -1).astype(np.int64)


def framing(preprocessor: Preprocessor, height: int, width: int) -> tuple[Axis, Axis]:
    def encoded(shades: np.ndarray) -> np.ndarray:
        grey = np.broadcast_to(shades, (height, width)).round().astype(np.uint8)
        pixels = np.asarray(next(iter(preprocessor.encode(grey).values())), np.float64)[0]
        return pixels[..., 0] if pixels.shape[2] < pixels.shape[0] else pixels[0]

    black, white = encoded(np.zeros(1)), encoded(np.full(1, 255))
    is_image = black != white
    if not is_image.any():
        raise _unknown()
    row, column = (int(np.median(at)) for at in np.nonzero(is_image))
    axes = []
    for own, line, shape in ((height, np.s_[:, column], (-1, 1)), (width, np.s_[row, :], (1, -1))):
        gradient = encoded(((np.arange(own) + 0.5) / own * 255).reshape(shape))
        at = np.flatnonzero(is_image[line])
        shares = (gradient - black)[line][at] / (white - black)[line][at]
        axes.append(_fitted(own, at + 0.5, shares, len(black[line])))
    return axes[0], axes[1]


def _fitted(own: int, centres: np.ndarray, shares: np.ndarray, size: int) -> Axis:
    """Resampling bends the gradient at the image's edges, so those are left out."""
    edge = min(1.5 / own, 0.3)
    inner = (shares > edge) & (shares < 1 - edge)
    if inner.sum() < 2:
        return Axis(own, size, 0, size)
    slope, intercept = np.polyfit(centres[inner], shares[inner], 1)
    if slope <= 0 or np.abs(slope * centres + intercept - shares)[inner].max() > _SLACK + 1 / own:
        raise _unknown()
    resized = round(1 / slope)
    middle = centres[inner].mean()
    return Axis(own, resized, round(middle - (slope * middle + intercept) * resized), size)


def _unknown() -> SampleError:
    return SampleError(
        "it is not known where the model's preprocessing moves its pixels",
        "Give the images as the model's input arrays, and the labels in the pixels of those.",
    )
