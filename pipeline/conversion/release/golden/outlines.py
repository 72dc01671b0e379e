"""Coarse figures about many samples, from which made-up inputs take their scale.

Whatever is in an outline can be worked out from a release, so it holds only what many samples share, rounded:
nothing of one sample, and of a column that does not vary only the power of two below it.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.core.batches import Batch
from pipeline.core.signature import TensorSpec
from pipeline.runtime.preprocess.layout import Layout

MIN_SAMPLES = 8  # fewer distinct ones give only the order of magnitude of the whole input

_FILE = "outlines.msgpack"
_MAX_SAMPLES = 512
_MAX_VALUES = 1 << 22  # of one input, once there are enough samples
_MAX_COLUMNS = 4096
_MAX_FACTORS = 16


class Columns(msgspec.Struct, frozen=True, tag=True):
    """A figure for each position on `axis`, or with no axis one for the whole input."""

    axis: int | None
    centre: list[float]
    factors: list[list[float]]  # the directions in which columns move together
    spread: list[float]  # what each varies by beyond that
    low: list[float]
    high: list[float]


class Mask(msgspec.Struct, frozen=True, tag=True):
    """Rows of one value, which may end or begin in a run of padding."""

    kept: int
    padding: int
    pads_left: bool


Outline = Columns | Mask


def outline(spec: TensorSpec, layout: Layout, batches: Iterable[Batch], corners: Sequence[Batch]) -> Outline:
    batch_axis = layout.batch_axis(spec)
    samples = _distinct_samples(spec, batch_axis, batches)
    is_whole = np.dtype(spec.dtype).kind in "biu"
    has_rows = spec.shape and batch_axis != len(spec.shape) - 1
    if has_rows and (mask := _mask(samples, is_whole)):
        if mask.padding != mask.kept:
            return mask
        # Texts of one length share a batch, so it may take the corners to show any padding.
        return _mask([batch.arrays[spec.name] for batch in corners], is_whole) or mask
    if len(samples) < MIN_SAMPLES:
        return _magnitude(_rows(samples, None), is_whole)
    axes = [
        axis
        for axis, size in enumerate(spec.shape)
        if axis != batch_axis and isinstance(size, int) and 1 < size <= _MAX_COLUMNS
    ]
    # Columns lie on the axis whose positions clearly differ, or else on the shortest, as channels do.
    axis = max(
        axes, key=lambda axis: (_unlikeness(_rows(samples, axis)), -int(spec.shape[axis])), default=None
    )
    return _columns(axis, _rows(samples, axis), is_whole)


def save_outlines(folder: Path, outlines: Mapping[str, Outline]) -> None:
    (folder / _FILE).write_bytes(msgspec.msgpack.encode(outlines))


def load_outlines(folder: Path) -> dict[str, Outline]:
    return msgspec.msgpack.decode((folder / _FILE).read_bytes(), type=dict[str, Outline])


def _distinct_samples(spec: TensorSpec, axis: int | None, batches: Iterable[Batch]) -> list[np.ndarray]:
    found: dict[bytes, np.ndarray] = {}
    for batch in batches:
        array = batch.arrays[spec.name]
        if axis is not None and array.shape[axis] == batch.size:
            found |= {each.tobytes(): each for each in np.split(array, batch.size, axis)[: batch.count]}
        else:
            found[array.tobytes()] = array
        is_large = sum(each.size for each in found.values()) > _MAX_VALUES
        if len(found) >= (2 * MIN_SAMPLES if is_large else _MAX_SAMPLES):
            break
    return list(found.values())


def _rows(samples: Sequence[np.ndarray], axis: int | None) -> np.ndarray:
    parts = (each.reshape(-1, 1) if axis is None else np.moveaxis(each, axis, -1) for each in samples)
    return np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts], dtype=np.float64)


def _unlikeness(rows: np.ndarray) -> int:
    """The tenths of the variance that come from the columns' having other levels and spreads."""
    return int(10 * (rows.mean(axis=0).var() + rows.std(axis=0).var()) / (rows.var() or 1))


def _mask(arrays: Sequence[np.ndarray], is_whole: bool) -> Mask | None:
    if not all(((array == 0) | (array == 1)).all() for array in arrays):
        return None
    changes = max(np.count_nonzero(array[..., 1:] != array[..., :-1], axis=-1).max() for array in arrays)
    if changes > 1 or not (changes or is_whole):
        return None
    for end in (0, -1):
        if len(kept := {int(value) for array in arrays for value in np.unique(array[..., end])}) == 1:
            value = kept.pop()
            return Mask(value, 1 - value if changes else value, pads_left=end == -1)
    return None


def _magnitude(values: np.ndarray, is_whole: bool) -> Columns:
    top = float(_power_of_two_below(np.abs(values).max())) or float(not is_whole)
    low = -top if values.min() < 0 else top / 16 if values.min() > 0 else 0.0
    return Columns(None, [(low + top) / 2], [], [(top - low) / 4], [low], [top])


def _columns(axis: int | None, rows: np.ndarray, is_whole: bool) -> Columns:
    # With the extremes drawn in, no one sample sets a figure, and a column of nearly one value is constant.
    extremes = max(1, len(rows) // 20)
    low, high = np.sort(rows, axis=0)[[extremes, -1 - extremes]]
    rows, varies = rows.clip(low, high), low < high
    centre, deviation = rows.mean(axis=0), np.where(varies, rows.std(axis=0), 1)
    standard = np.where(varies, (rows - centre) / deviation, 0)
    factors = _shared_directions(standard)
    spread = deviation * np.sqrt(np.maximum(1 - (factors**2).sum(axis=0), 2**-20))

    fine, coarse = _power_of_two_below(spread / 2), _power_of_two_below(deviation / 2)
    centre, factors, spread = (np.round(x / fine) * fine for x in (centre, factors * deviation, spread))
    below = np.sign(low) * _power_of_two_below(np.abs(low))
    if is_whole:  # inwards, since it may index a table
        bounds = np.ceil(low / coarse) * coarse, np.floor(high / coarse) * coarse
    else:  # outwards, but what is positive stays so
        least = np.where(low > 0, below, -np.inf)
        bounds = np.maximum(np.floor(low / coarse) * coarse, least), np.ceil(high / coarse) * coarse

    # A constant is replaced by smaller values. For zero, those are as small as anything that varies.
    if not is_whole:
        below = np.where(below == 0, min(fine[varies], default=1), below)
    return Columns(
        axis,
        centre=np.where(varies, centre, 0.75 * below).tolist(),
        factors=factors.tolist(),
        spread=np.where(varies, spread, np.abs(below) / 16).tolist(),
        low=np.where(varies, bounds[0], np.minimum(below, below / 2)).tolist(),
        high=np.where(varies, bounds[1], np.maximum(below, below / 2)).tolist(),
    )


def _shared_directions(standard: np.ndarray) -> np.ndarray:
    """The principal components that stand out from chance, and that no few rows account for."""
    count, width = standard.shape
    shares, sizes, directions = np.linalg.svd(standard, full_matrices=False)
    stands_out = sizes**2 / count > 1.5 * (1 + np.sqrt(width / count)) ** 2
    is_shared = (shares**2).max(axis=0) <= 1 / MIN_SAMPLES
    return (directions * sizes[:, None] / np.sqrt(count))[stands_out & is_shared][:_MAX_FACTORS]


def _power_of_two_below(value: Any) -> np.ndarray:
    """The largest that is no more than the value, and zero for zero."""
    return np.where(value > 0, np.ldexp(0.5, np.frexp(value)[1]), 0)
