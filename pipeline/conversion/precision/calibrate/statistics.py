"""What calibration learns of a graph. Its size does not depend on the samples, and parts of it merge."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import load_file, save_file

from pipeline.conversion.graph.queries import name_of
from pipeline.conversion.precision.layers import Layer

# A bin for each value of a magnitude's top 16 bits: under 0.8% wide, with no range to know beforehand.
BINS = 1 << 15
RANGES_FOLDER = "ranges"
_RANGES_FILE = "ranges.msgpack"  # JSON has no infinity
_DISTRIBUTIONS_FILE = "distributions.safetensors"
_CHUNK = 1 << 18  # elements that are counted at once, to stay in the CPU's cache


@dataclass
class Ranges:
    """The least and greatest value of each float tensor, and the work of each layer, by name."""

    samples: int = 0
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    multiply_accumulates: dict[str, float] = field(default_factory=dict)
    fully_masked: set[str] = field(default_factory=set)  # scores that had a row with every position masked
    channels: dict[str, list[np.ndarray]] = field(default_factory=dict)  # lows and highs, for streams

    def peak(self, name: str) -> float | None:
        return max(map(abs, self.bounds[name])) if name in self.bounds else None

    def widen(self, name: str, low: float, high: float) -> None:
        known = self.bounds.get(name, (low, high))
        self.bounds[name] = (min(known[0], low), max(known[1], high))

    def widen_channels(self, name: str, low: np.ndarray, high: np.ndarray) -> None:
        known = self.channels.get(name, (low, high))
        self.channels[name] = [np.minimum(known[0], low), np.maximum(known[1], high)]

    def add_work(self, layer: str, amount: float) -> None:
        self.multiply_accumulates[layer] = self.multiply_accumulates.get(layer, 0) + amount

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        data = msgspec.msgpack.encode(self, enc_hook=lambda array: array.tolist(), order="deterministic")
        (folder / _RANGES_FILE).write_bytes(data)

    @classmethod
    def load(cls, folder: Path) -> "Ranges":
        data = (folder / _RANGES_FILE).read_bytes()
        return msgspec.msgpack.decode(data, type=cls, dec_hook=lambda _, values: np.array(values, np.float32))


@dataclass
class Distribution:
    """A histogram of one tensor's magnitudes, and the extremes and the sum of each of its channels."""

    counts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    total: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, channel_axis: int, weight: float = 1) -> "Distribution":
        top_halves = np.ascontiguousarray(array, "<f4").reshape(-1).view("<u2")[1::2]
        counts = np.zeros(BINS)
        for start in range(0, top_halves.size, _CHUNK):
            found = np.bincount(top_halves[start : start + _CHUNK])
            for half in (found[:BINS], found[BINS:]):  # by sign
                counts[: half.size] += half
        others = tuple(axis for axis in range(array.ndim) if axis != channel_axis % array.ndim)
        total = array.sum(others).astype(np.float64)
        return cls(counts * weight, array.min(others), array.max(others), total * weight)

    @property
    def mean(self) -> np.ndarray:
        """Of each channel, on a grid that is far coarser than the noise of summing in another order."""
        grid = 2.0 ** (np.frexp(np.maximum(-self.low, self.high))[1] - 12)
        return (np.rint(self.total * self.total.size / self.counts.sum() / grid) * grid).astype(np.float32)

    def merged(self, other: "Distribution") -> "Distribution":
        counts = self.counts + other.counts
        if self.low.shape != other.low.shape:  # a skip connection need not have a fixed number of channels
            low, high = min(self.low.min(), other.low.min()), max(self.high.max(), other.high.max())
            return Distribution(counts, np.array([low]), np.array([high]), np.zeros(1))
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Distribution(counts, low, high, self.total + other.total)


def input_key(layer: Layer) -> str:
    return f"{name_of(layer.input)}@{layer.channel_axis}"


def skip_key(layer: Layer) -> str | None:
    residual = layer.residual()
    return residual and f"{residual[0].inputs[residual[1]].name}@1"  # type: ignore[union-attr]


@dataclass
class Statistics:
    ranges: Ranges = field(default_factory=Ranges)
    distributions: dict[str, Distribution] = field(default_factory=dict)  # by input_key and skip_key

    def add(self, key: str, distribution: Distribution) -> None:
        known = self.distributions.get(key)
        self.distributions[key] = known.merged(distribution) if known else distribution

    def merge(self, other: "Statistics") -> None:
        self.ranges.samples += other.ranges.samples
        self.ranges.fully_masked |= other.ranges.fully_masked
        for name, bounds in other.ranges.bounds.items():
            self.ranges.widen(name, *bounds)
        for name, pair in other.ranges.channels.items():
            self.ranges.widen_channels(name, *pair)
        for name, amount in other.ranges.multiply_accumulates.items():
            self.ranges.add_work(name, amount)
        for key, distribution in other.distributions.items():
            self.add(key, distribution)

    def save(self, folder: Path) -> None:
        self.ranges.save(folder / RANGES_FOLDER)
        arrays = {}
        for key, distribution in self.distributions.items():
            counts = np.rint(distribution.counts)
            used = np.flatnonzero(counts > 0)
            parts = vars(distribution) | {"bins": used, "counts": counts[used]}
            arrays.update({f"{part}:{key}": np.ascontiguousarray(array) for part, array in parts.items()})
        save_file(arrays, folder / _DISTRIBUTIONS_FILE)

    @classmethod
    def load(cls, folder: Path) -> "Statistics":
        arrays = load_file(folder / _DISTRIBUTIONS_FILE)
        distributions = {}
        for key in (name.removeprefix("bins:") for name in arrays if name.startswith("bins:")):
            counts = np.zeros(BINS)
            counts[arrays[f"bins:{key}"]] = arrays[f"counts:{key}"]
            distributions[key] = Distribution(
                counts, *(arrays[f"{p}:{key}"] for p in ("low", "high", "total"))
            )
        return cls(Ranges.load(folder / RANGES_FOLDER), distributions)
