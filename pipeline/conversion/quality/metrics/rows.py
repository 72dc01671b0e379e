"""What is kept of each sample for scoring: a few small arrays, its label among them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.core.batches import Arrays

Row = Arrays
Rows = Sequence[Row]

_FILE = "rows.npz"


def column(rows: Rows, name: str) -> np.ndarray:
    """The rows' arrays end to end."""
    return np.concatenate([row[name] for row in rows])


def owners(rows: Rows, name: str) -> np.ndarray:
    """For each entry of `column`, the sample that it is from."""
    return np.repeat(np.arange(len(rows)), [len(row[name]) for row in rows])


def save_rows(folder: Path, rows: Rows) -> None:
    """All rows have the same names, and the arrays of one name the same number of axes."""
    names = list(rows[0]) if rows else []
    arrays = {"names": np.array(names, str)}
    for position, name in enumerate(names):
        arrays[f"values{position}"] = np.concatenate([row[name].ravel() for row in rows])
        arrays[f"shapes{position}"] = np.array([row[name].shape for row in rows], np.int64)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / _FILE, allow_pickle=False, **arrays)


def load_rows(folder: Path) -> list[Row]:
    columns = {}
    with np.load(folder / _FILE) as file:
        for position, name in enumerate(file["names"].tolist()):
            shapes = file[f"shapes{position}"]
            parts = np.split(file[f"values{position}"], shapes.prod(axis=1).cumsum()[:-1])
            columns[name] = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    return [dict(zip(columns, arrays, strict=True)) for arrays in zip(*columns.values(), strict=True)]
