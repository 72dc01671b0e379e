"""Rounding the matrices in the order that they run, each on the inputs that those before it now give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from pipeline.conversion.graph.queries import name_of
from pipeline.conversion.precision.blocks.bench import Bench
from pipeline.conversion.precision.blocks.matrices import Matrix
from pipeline.conversion.precision.blocks.rounding import Moments, Rounded, Rounder
from pipeline.conversion.precision.layers import Layer
from pipeline.core.batches import Arrays

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Fit:
    """A matrix's two forms wait on disk, and are read when they are used."""

    folder: Path
    bits: int
    error: float | None  # of its layers' outputs, in the narrow form

    def narrow(self) -> Rounded:
        return Rounded.load(self.folder / "narrow", self.bits)

    def wide(self) -> Rounded | None:
        """What the search may raise it to. None is float."""
        return Rounded.load(self.folder / "wide", 8) if self.bits == 4 else None


def fit(
    bench: Bench, matrices: Sequence[Matrix], calls: Sequence[Arrays], bits: int, scratch: Path
) -> dict[Matrix, Fit]:
    """A matrix that has several readers is rounded once the last of them has its input."""
    owners = {layer.node: matrix for matrix in matrices for layer in matrix.layers}
    fits = {m: _fit(m, Rounder(len(m.weights)), None, bits, scratch) for m in matrices if not m.layers}
    waiting = {matrix: len(matrix.layers) for matrix in matrices if matrix.layers}
    gathered: dict[Matrix, Moments] = {}
    # In 8 bits the inputs drift too little to be worth a second pass through the graph.
    states, exact = list(calls), list(calls) if bits == 4 else None

    def rounded(matrix: Matrix) -> np.ndarray | None:
        return fits[matrix].narrow().values() if matrix in fits and exact else None

    for section in bench.sections:
        readers = [(layer, owners[layer.node]) for layer in section.layers]
        if alone := [matrix for _, matrix in readers if len(matrix.names) == 1]:
            moments = Moments(len(alone[0].weights))
            _observe(moments, section.layers[0], states, exact)
            rounder = Rounder(len(alone[0].weights), moments)
            fits |= {matrix: _fit(matrix, rounder, moments, bits, scratch) for matrix in alone}
        for layer, matrix in readers:
            waiting[matrix] -= 1
            if matrix not in alone:  # no one change to its weights makes up for the drift at all its readers
                _observe(gathered.setdefault(matrix, Moments(len(matrix.weights))), layer, states, None)
                if not waiting[matrix]:
                    moments = gathered.pop(matrix)
                    rounder = Rounder(len(matrix.weights), moments, is_also_table=matrix.table is not None)
                    fits[matrix] = _fit(matrix, rounder, moments, bits, scratch)
        if not any(waiting.values()):
            break
        section.advance(states, rounded)
        if exact and not fits:
            exact = list(states)
        elif exact:
            section.advance(exact)
    return {matrix: fits[matrix] for matrix in matrices}


def _fit(matrix: Matrix, rounder: Rounder, moments: Moments | None, bits: int, scratch: Path) -> Fit:
    folder, narrow = Path(mkdtemp(dir=scratch)), rounder.round(matrix.weights, bits)
    narrow.save(folder / "narrow")
    if bits == 4:
        rounder.round(matrix.weights, 8).save(folder / "wide")
    return Fit(folder, bits, moments.error(matrix.weights, narrow) if moments else None)


def _observe(
    moments: Moments, layer: Layer, states: Sequence[Arrays], exact: Sequence[Arrays] | None
) -> None:
    def rows(some: Sequence[Arrays]) -> np.ndarray:
        inputs = (np.moveaxis(state[name_of(layer.input)], layer.channel_axis, -1) for state in some)
        return np.concatenate([each.reshape(-1, each.shape[-1]) for each in inputs])

    calls = max(_ROWS_AT_ONCE // max(len(rows(states[:1])), 1), 1)
    for start in range(0, len(states), calls):
        some = slice(start, start + calls)
        moments.add(rows(states[some]), rows(exact[some]) if exact else None)
