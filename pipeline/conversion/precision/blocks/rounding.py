"""Rounding a matrix so that its product with the calibration inputs changes least. This is GPTQ.

A matrix is [input, output] here, and a block is a run of inputs in one output's column.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from pipeline.core.precisions import PRECISIONS

BLOCK = PRECISIONS["int4"].block_size or 1
_CLIPPINGS = (1.08, 1.0, 0.96, 0.92, 0.88, 0.84, 0.78)  # factors on the scale that just holds a block
_ROWS_AT_ONCE = 64
_VALUES_AT_ONCE = 1 << 21
_VALUES_IN_CACHE = 1 << 16
_LEAST_DAMPING = 0.01
_DAMPING = 0.5  # is added to that when there are just as many rows as inputs
_MAKE_UP = 0.6  # of the drift that earlier layers cause. Some of what the samples show of it is chance.
_SAMPLED_OUTPUTS = 128


@dataclass(frozen=True)
class Rounded:
    """In 4 bits each block has a scale. In 8 each column has, since TensorRT takes no blocks of int8."""

    bits: int
    steps: np.ndarray  # int8
    scales: np.ndarray  # float32, [blocks or 1, output]

    def save(self, file: Path) -> None:
        save_file({"steps": self.steps, "scales": np.ascontiguousarray(self.scales)}, file)

    @classmethod
    def load(cls, file: Path, bits: int) -> "Rounded":
        return cls(bits, **load_file(file))

    def values(self) -> np.ndarray:
        values = self.steps.astype(np.float32)
        size = BLOCK if self.bits == 4 else len(values)
        for block, scales in enumerate(self.scales):
            values[block * size : (block + 1) * size] *= scales
        return values


class Moments:
    """What is known of a layer's inputs: how they vary together, and how earlier rounding has moved them."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.products = np.zeros((width, width), np.float32)
        self.drift: np.ndarray | None = None

    def add(self, rows: np.ndarray, exact: np.ndarray | None = None) -> None:
        """`exact` is what the float model has in place of these rows."""
        self.count += len(rows)
        self.products += rows.T @ rows
        if exact is not None and exact.shape == rows.shape:
            drift = rows.T @ (exact - rows)
            self.drift = drift if self.drift is None else self.drift + drift

    def damped(self, least: float = _LEAST_DAMPING) -> np.ndarray:
        """The fewer rows there were for its width, the more of what they have in common is chance."""
        products = self.products.astype(np.float64)
        energies = products.diagonal().copy()
        share = least + _DAMPING * len(products) / max(self.count, 1)
        usual = np.median(energies) or energies.mean() or 1  # an input that was silent may not stay so
        np.fill_diagonal(products, energies + share * (energies + usual) / 2 + 1e-4 * energies)
        return products

    def error(self, weights: np.ndarray, rounded: Rounded) -> float:
        """The relative error that rounding adds to the layer's output."""
        some = slice(None, None, max(weights.shape[1] // _SAMPLED_OUTPUTS, 1))
        exact = np.ascontiguousarray(weights[:, some])
        moved = Rounded(rounded.bits, rounded.steps[:, some], rounded.scales[:, some]).values() - exact
        noise, signal = (np.sum(each * (self.products @ each), dtype=np.float64) for each in (moved, exact))
        return float(np.sqrt(max(noise, 0) / signal)) if signal > 0 else 0.0


class Rounder:
    """For the matrices that read one input. With no moments, each weight goes to its nearest step."""

    def __init__(self, width: int, moments: Moments | None = None, is_also_table: bool = False) -> None:
        self._order, self._importance = np.arange(width), np.ones(width, np.float32)
        self._feedback: np.ndarray | None = None
        self._make_up: np.ndarray | None = None
        if moments is None:
            return
        # A lookup gets no good of errors that cancel in a product, so less of them is passed on.
        products = moments.damped(0.1 if is_also_table else _LEAST_DAMPING)
        if moments.drift is not None:
            self._make_up = (_MAKE_UP * np.linalg.solve(products, moments.drift)).astype(np.float32)
        # The largest inputs go first, while most weights are still free to make up for their errors.
        self._order = np.argsort(-products.diagonal(), kind="stable")
        backwards = self._order[::-1]
        factor = np.linalg.cholesky(products[np.ix_(backwards, backwards)])[::-1, ::-1]
        pivots = factor.diagonal()
        self._importance[self._order] = (pivots / pivots.max()) ** 2
        self._feedback = np.ascontiguousarray((factor / pivots).T, np.float32)

    def round(self, weights: np.ndarray, bits: int) -> Rounded:
        steps, scales = np.empty(weights.shape, np.int8), []
        columns = max(_VALUES_AT_ONCE // len(weights), 512)
        for start in range(0, weights.shape[1], columns):
            part = np.ascontiguousarray(weights[:, start : start + columns])
            if self._make_up is not None:
                part = part + self._make_up @ part
            scales.append(_in_fp16(self._block_scales(part) if bits == 4 else _column_scales(part)))
            steps[self._order, start : start + columns] = self._steps(part, scales[-1], bits)
        return Rounded(bits, steps, np.hstack(scales))

    def _block_scales(self, weights: np.ndarray) -> np.ndarray:
        """Chosen before any weight moves, so that blocks stay runs of neighbours whatever the order."""
        scales = np.empty((-(-len(weights) // BLOCK), weights.shape[1]), np.float32)
        for block in range(len(scales)):
            rows = slice(block * BLOCK, (block + 1) * BLOCK)
            for start in range(0, weights.shape[1], _VALUES_IN_CACHE // BLOCK):
                columns = slice(start, start + _VALUES_IN_CACHE // BLOCK)
                scales[block, columns] = _best_scales(weights[rows, columns], self._importance[rows])
        return scales

    def _steps(self, weights: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
        """In the order of rounding. Each row takes on what it can of the errors of the rows before it."""
        lowest, highest = (-8, 7) if bits == 4 else (-127, 127)
        blocks = self._order // BLOCK if bits == 4 else np.zeros_like(self._order)
        if self._feedback is None:
            return np.rint(weights / scales[blocks]).clip(lowest, highest)
        errors, steps = weights[self._order], np.empty(weights.shape, np.int8)
        for start in range(0, len(errors), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            wanted = errors[rows] + self._feedback[rows, :start] @ errors[:start]
            for row, values in enumerate(wanted, start):
                scale = scales[blocks[row]]
                values += self._feedback[row, start:row] @ errors[start:row]
                steps[row] = nearest = np.minimum(np.maximum(np.rint(values / scale), lowest), highest)
                errors[row] -= nearest * scale
        return steps


def _best_scales(block: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """The steps go from -8 to 7. TensorRT wants a scale above zero, so -8 serves only negative weights."""
    holding = np.maximum(np.maximum(block.max(0) / 7, block.min(0) / -8), np.finfo(np.float32).tiny)
    units, losses = block / holding, []
    for clipping in _CLIPPINGS:
        exact = units * np.float32(1 / clipping)
        exact -= np.rint(exact).clip(-8, 7)
        losses.append(clipping**2 * (importance @ np.square(exact, out=exact)))
    return holding * np.array(_CLIPPINGS, np.float32)[np.argmin(losses, 0)]


def _column_scales(weights: np.ndarray) -> np.ndarray:
    return np.abs(weights).max(0, keepdims=True) / 127


def _in_fp16(scales: np.ndarray) -> np.ndarray:
    """Values that fp16 holds, so that they can be stored in it, unless the weights are beyond its range."""
    limits = np.finfo(np.float16)
    if not 64 * float(limits.smallest_subnormal) < scales.max() < limits.max:
        return np.maximum(scales, max(scales.max() * 1e-9, np.finfo(np.float32).tiny))
    return np.maximum(scales.astype(np.float16), limits.smallest_subnormal).astype(np.float32)
