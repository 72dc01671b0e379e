"""Where to clip a tensor: the calibration methods, each a function of the histogram alone."""

import numpy as np

from pipeline.conversion.precision.calibrate.statistics import BINS
from pipeline.conversion.precision.quantize.formats import INT8, NumberFormat

METHODS = ("max", "mse", "entropy", "percentile")

_EDGES = (np.arange(BINS + 1, dtype=np.uint32) << 16).view(np.float32)[: 0x7F80 + 1].astype(np.float64)
_OCTAVE = 128  # bins
_OCTAVES_SEARCHED = 6
_ENTROPY_BINS = 2048


def clip_value(
    counts: np.ndarray, method: str, percentile: float, number_format: NumberFormat = INT8
) -> float:
    """The magnitude that the format's largest value should stand for."""
    used = np.flatnonzero(counts[1:] > 0) + 1  # zeros are exact at any scale
    if not used.size:
        return 0.0
    if method == "percentile":
        below = np.cumsum(counts)[used]
        return float(_EDGES[used[np.searchsorted(below, below[-1] * percentile / 100)] + 1])
    if method == "mse":
        return _least_squared_error(counts, used, number_format)
    if method == "entropy":
        return _least_divergence(counts, used)
    return float(_EDGES[used[-1] + 1])


def _least_squared_error(counts: np.ndarray, used: np.ndarray, number_format: NumberFormat) -> float:
    top = used[-1] + 1
    clips = _EDGES[top : max(top - _OCTAVES_SEARCHED * _OCTAVE, 0) : -8, None]
    centres = (_EDGES[used] + _EDGES[used + 1]) / 2
    step = clips / number_format.limit
    if not number_format.dtype.is_integer():
        step = np.maximum(step / 512, centres / 11)  # three bits of mantissa
    rounding = np.where(centres < step / 2, centres**2, step**2 / 12)
    errors = np.where(centres > clips, (centres - clips) ** 2 + rounding, rounding)
    return float(clips[np.argmin(errors @ counts[used]), 0])


def _least_divergence(counts: np.ndarray, used: np.ndarray, levels: int = 128) -> float:
    """The clip whose 128 levels lose the least information (Kullback-Leibler) about the magnitudes."""
    edges = _EDGES[used[0] : used[-1] + 2]
    below = np.concatenate([[0], np.cumsum(counts[used[0] : used[-1] + 1])])
    grid = np.linspace(0, edges[-1], _ENTROPY_BINS + 1)
    mass = np.diff(np.interp(grid, edges, below))
    mass[0] = min(mass[0], mass[1])  # a spike at zero, as after GELU, would outweigh everything else
    mass /= mass.sum()
    sizes = range(_ENTROPY_BINS, levels - 1, -16)
    return float(grid[min(sizes, key=lambda size: _divergence(mass, size, levels))])


def _divergence(mass: np.ndarray, size: int, levels: int) -> float:
    kept = mass[:size]
    clipped = np.append(kept[:-1], mass[size - 1 :].sum())
    occupied = clipped > 0
    level = np.arange(size) * levels // size
    # A level's mass is spread over its occupied bins. It lacks what was clipped, which is the penalty.
    spread = (np.bincount(level, kept) / np.maximum(np.bincount(level, occupied), 1))[level]
    return float(np.sum(clipped[occupied] * np.log(clipped[occupied] / np.maximum(spread[occupied], 1e-12))))
