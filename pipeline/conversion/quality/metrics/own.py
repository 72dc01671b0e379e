"""A metric that the user wrote. It gets the outputs and the labels of the whole set."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.conversion.quality.metrics.interval import OnSubset
from pipeline.conversion.quality.metrics.rows import Row, Rows
from pipeline.conversion.quality.metrics.scorer import Answer, Scorer, UnscorableError

_LABEL, _OUTPUT = "label", "output:"


@dataclass(frozen=True, kw_only=True)
class OwnMetric(Scorer):
    function: Callable[..., Any]

    groups = 20
    has_units = True
    undefined_when = "it returned NaN or infinity"

    def row(self, answer: Answer, label: Any) -> Row:
        outputs = {self.output: self.scored_output(answer)} if self.output else answer.outputs
        row = {f"{_OUTPUT}{name}": array.copy() for name, array in outputs.items()}
        return row if label is None else row | {_LABEL: np.asarray(label)}

    def reduce_texts(self, texts: Sequence[str], labels: Sequence[Any]) -> list[Row]:
        pairs = zip(texts, labels, strict=True)
        return [{f"{_OUTPUT}text": np.array(text), _LABEL: np.asarray(label)} for text, label in pairs]

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        is_even = {name: len({row[name].shape for row in rows}) == 1 for name in rows[0]}

        def gathered(name: str, kept: np.ndarray) -> Any:
            """Always copies, which the function may change."""
            arrays = [rows[index][name] for index in np.flatnonzero(kept).tolist()]
            if arrays[0].dtype.kind == "U":
                return [array.tolist() for array in arrays]
            return np.stack(arrays) if is_even[name] else [array.copy() for array in arrays]

        def call(kept: np.ndarray) -> float:
            columns = {name: gathered(name, kept) for name in is_even}
            labels = columns.pop(_LABEL, None)
            outputs = {name.removeprefix(_OUTPUT): each for name, each in columns.items()}
            try:
                return float(self.function(outputs, labels))
            except Exception as error:
                raise UnscorableError(
                    f"The metric {self.name} failed: {type(error).__name__}: {error}",
                    "It is called with a dict of the outputs and with the labels, and must return a number.",
                ) from error

        def on_subset(kept: np.ndarray) -> float:
            if kept.all():
                return call(kept)
            with suppress(UnscorableError):  # a part of the set may lack a class, say
                return call(kept)
            return math.nan

        return on_subset
