"""The error of each column or channel of an output, against how much that part varies between samples.

A norm over a whole output is flattered by an offset and by large neighbours. This figure is not: it is 1
for a constant answer. Arrays here have their samples on axis 0, and a *position* is one index into a sample.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Shares of a position's own size. Below the first, its variation is fp32's rounding; the second is forgiven.
_LEAST_VARIATION, _FP32_NOISE = 1e-5, 1e-6
# Shares of the output's unit. A position that varies less is still; a rarely active part gets the floor.
_NEGLIGIBLE, _SPARSE_FLOOR = 1e-3, 0.1
# Wide outputs have dead channels, and probabilities unlikely classes. A few other values each mean something.
_FEW_QUANTITIES, _NEGLIGIBLE_QUANTITY = 16, 1e-5
_SPARSE_SHARE, _FEWEST_ACTIVE = 0.1, 8
# A part is judged by itself alone once this many samples, and in a case this many values, speak for it.
_AMPLE_SAMPLES, _AMPLE_VALUES = 4, 16
_FEW_VALUES = 32
_PARTS_FOR_AN_OUTLIER, _OUTLIER_ALLOWANCE = 50, 1.5
# These stand for "never", and are no signal: anything up to the first, and the others beside far
# larger values. A mask may have been added to a score, so it need only be near.
_MASK, _MILD_MASKS, _NEAR = -1e9, (-1e8, -1e7, -1e6, -1e5, -65504, -1e4), 100
_BLOCK_VALUES = 1 << 18
# The sums take 64 bytes a position, and a language model's logits have tens of millions.
_MOST_POSITIONS, _FEWEST_ROWS = 1 << 22, 32


class Worst(NamedTuple):
    error: float
    axis: int | None = None  # of a sample; None for the whole output
    position: int = 0


@dataclass(frozen=True)
class _Parts:
    """The slices along one axis. Scales are squared."""

    axis: int | None
    level: np.ndarray
    scale: np.ndarray
    trust: np.ndarray  # from 0 to 1: how far a part's own ratio is more than luck


class Signal:
    """Running sums for each position, so memory does not grow with the samples."""

    def __init__(self) -> None:
        self._sums: np.ndarray | None = None
        self._varying_axes: set[int] = set()

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        if (step := _row_step(expected)) > 1:
            actual, expected = actual[..., ::step, :], expected[..., ::step, :]
            self._varying_axes.add(expected.ndim - 3)
        sums = self._room_for(expected.shape[1:])
        count, origin, total, squares, low, high, nonzero, errors = (sums[row, ...] for row in range(8))
        for error, values, counted in _blocks(actual, expected):
            added = counted.sum(0)
            # Measured from a value of its own, a small variation on a large level keeps its digits.
            np.divide(values.sum(0), added, out=origin, where=(count == 0) & (added > 0))
            count += added
            nonzero += np.count_nonzero(values, axis=0)
            values -= origin
            values *= counted
            total += values.sum(0)
            squares += np.einsum("i...,i...->...", values, values)
            errors += np.einsum("i...,i...->...", error, error)
            np.minimum(low, values.min(0), out=low)
            np.maximum(high, values.max(0), out=high)

    def judge(self, by_parts: bool = True) -> tuple[Worst, "Yardstick"]:
        """The worst part on the samples so far, and the scales by which to judge other samples."""
        assert self._sums is not None
        count, origin, total, squares, low, high, nonzero, errors = self._sums
        seen = np.maximum(count, 1)
        shift = total / seen
        level, variation = origin + shift, np.maximum(squares - total * shift, 0)
        size = count * level**2
        are_quantities = count.size < _FEW_QUANTITIES and (
            np.min(origin + low) < 0 or np.max(origin + high) > 1
        )
        varies = variation > _LEAST_VARIATION**2 * size
        if are_quantities or not varies.any():  # then the last digits may be the answer, as of a latitude
            varies = variation > (2 * _FP32_NOISE) ** 2 * size
        # Neighbours in pixels or dollars must not make a score from 0 to 1 look negligible, hence the cap.
        usual = np.sum(variation * varies) / np.sum(count * varies) if varies.any() else np.mean(level**2)
        unit = min(usual, 1) or 1
        varies &= variation >= (_NEGLIGIBLE_QUANTITY if are_quantities else _NEGLIGIBLE) ** 2 * unit * count
        beyond_noise = np.maximum(np.sqrt(errors) - _FP32_NOISE * np.sqrt(size), 0) ** 2
        # What does not vary has only its size to be judged by.
        errors = np.where(varies, beyond_noise, errors * unit / np.maximum(level**2, unit))
        peak = np.maximum(high - shift, shift - low) ** 2

        worst, every_parts = Worst(0.0), []
        for axis in self._axes() if by_parts else [None]:
            values, active, error, energy, mean = (
                _along(array, axis) for array in (count, nonzero * varies, errors, variation, count * level)
            )
            values, is_still = np.maximum(values, 1), active == 0
            is_sparse = (active < np.maximum(_SPARSE_SHARE * values, _FEWEST_ACTIVE)) & (len(values) > 1)
            floor = np.where(is_still, 1, is_sparse * np.maximum(_SPARSE_FLOOR**2, 1 / values)) * unit
            scale = np.maximum(energy / values * _luck(values), floor)
            carriers = energy / np.where(is_still, 1, _along(peak, axis, np.maximum))
            trust = np.where(is_still, 1, np.minimum(carriers / _AMPLE_SAMPLES, 1))
            pooled = error[~is_still].sum() / (energy[~is_still].sum() or 1)
            worst = max(worst, _worst(error / values / scale, trust, pooled, axis), key=lambda w: w.error)
            own_size = np.maximum(_along(size, axis) / values, unit)
            every_parts.append(_Parts(axis, mean / values, np.where(is_still, own_size, scale), trust))
        return worst, Yardstick(count.shape, every_parts)

    def _axes(self) -> list[int | None]:
        """The whole output, and each axis of a fixed size. The others count tokens, frames or nodes."""
        assert self._sums is not None
        sizes = enumerate(self._sums.shape[1:])
        return [None, *(axis for axis, size in sizes if size > 1 and axis not in self._varying_axes)]

    def _room_for(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._sums is None or self._sums.ndim != len(shape) + 1:
            self._sums = np.zeros((8, *shape))
        missing = np.subtract(shape, self._sums.shape[1:])
        self._varying_axes.update(np.flatnonzero(missing).tolist())
        if (missing > 0).any():
            self._sums = np.pad(self._sums, [(0, 0), *((0, max(more, 0)) for more in missing)])
        return self._sums[:, *map(slice, shape)]


@dataclass(frozen=True)
class Yardstick:
    """The scales of an output's parts, for samples that are too few to show them or have another shape."""

    shape: tuple[int, ...]
    parts: list[_Parts]

    def worst(self, actual: np.ndarray, expected: np.ndarray) -> Worst:
        found = []
        for parts, ratios, values in self._ratios(actual, expected):
            ample = np.minimum(values / _AMPLE_VALUES, len(expected) / _AMPLE_SAMPLES)
            found.append(_worst(ratios, np.minimum(parts.trust, ample), ratios.mean(), parts.axis))
        return max(found, key=lambda worst: worst.error)

    def mean_square(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Over the parts. Unlike the worst of them, it adds up over independent causes of error."""
        return max(float(ratios.mean()) for _, ratios, _ in self._ratios(actual, expected))

    def _ratios(
        self, actual: np.ndarray, expected: np.ndarray
    ) -> Iterator[tuple[_Parts, np.ndarray, np.ndarray]]:
        if (step := _row_step(expected)) > 1:
            actual, expected = actual[..., ::step, :], expected[..., ::step, :]
        sums = np.zeros((4, *expected.shape[1:]))
        for error, values, counted in _blocks(actual, expected):
            beyond_noise = np.maximum(np.abs(error) - _FP32_NOISE * np.abs(values), 0)
            for row, array in enumerate((counted, values, values**2, beyond_noise**2)):
                sums[row] += array.sum(0)
        for parts in self.parts:
            axis = parts.axis
            if axis is None or (
                sums.ndim - 1 == len(self.shape) and sums.shape[axis + 1] == self.shape[axis]
            ):
                values = np.maximum(_along(sums[0], axis), 1)
                mean, square, error = (_along(array, axis) / values for array in sums[1:])
                # At another shape the values themselves may be of another size, as a sum's are.
                scale = np.maximum(parts.scale, square - mean**2 + (mean - parts.level) ** 2)
                yield parts, error / scale, values


def _row_step(samples: np.ndarray) -> int:
    """A huge sample is taken at even steps along its last axis but one, which counts tokens or pixel rows."""
    if samples.ndim < 3:
        return 1
    return min(math.ceil(samples[0].size / _MOST_POSITIONS), samples.shape[-2] // _FEWEST_ROWS)


def _worst(ratios: np.ndarray, trust: np.ndarray, pooled: float, axis: int | None) -> Worst:
    """Among many parts, or those that rest on few samples, some are bound to be further off by chance."""
    tempered = trust * ratios + (1 - trust) * pooled
    tempered[np.argsort(-tempered)[: len(tempered) // _PARTS_FOR_AN_OUTLIER]] /= _OUTLIER_ALLOWANCE**2
    position = int(tempered.argmax())
    return Worst(float(np.sqrt(tempered[position])), axis, position)


def _luck(values: np.ndarray) -> np.ndarray:
    """How many times too small the least of so many parts' variances comes out, where each has few values."""
    return np.where(values < _FEW_VALUES, float(len(values)) ** (2 / np.maximum(values - 1, 1)), 1)


def _along(array: np.ndarray, axis: int | None, combine: np.ufunc = np.add) -> np.ndarray:
    """A value for each part."""
    others = tuple(other for other in range(np.ndim(array)) if other != axis)
    return np.atleast_1d(combine.reduce(array, others))


def _blocks(actual: np.ndarray, expected: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The error and the reference in float64, with zeros wherever the third array says not to count."""
    rows = max(1, _BLOCK_VALUES * len(expected) // expected.size)
    for start in range(0, len(expected), rows):
        error, values = (array[start : start + rows].astype(np.float64) for array in (actual, expected))
        counted = (values > _MASK) & (values < np.inf)
        lowest, highest = values.min(), values.max()
        for mask in _MILD_MASKS:
            if lowest <= mask + _NEAR and highest > mask / 10:
                counted &= np.abs(values - mask) > _NEAR
        if not counted.all():
            error[~counted] = values[~counted] = 0
        error -= values
        yield error, values, counted
