"""Running any number of samples as calls that lie within a graph's profiles."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.core.batches import Arrays, Run
from pipeline.core.errors import ModelError
from pipeline.core.signature import Axis, DimRange, dims_in, size_of
from pipeline.runtime.preprocess.layout import Layout, Sample, shown_shape
from pipeline.runtime.preprocess.stacking import stack

Answers = dict[str, np.ndarray | list[np.ndarray]]

_WAITING_BYTES = 2**27  # of samples that wait for others of their shape
# How far other rows may move a row's answer. A quantized graph may take its scales from the whole batch.
_SWAY, _QUANTIZED_SWAY = 0.01, 0.1


class Row(NamedTuple):
    arrays: Arrays  # within a profile, with a batch axis of size 1
    own_sizes: Mapping[str, int]  # before it was padded


@dataclass
class Calls:
    layout: Layout
    run: Run
    is_quantized: bool = False
    _has_kept_rows_apart: bool = field(default=False, init=False)

    def of_arrays(self, arrays: Arrays) -> Arrays:
        """Arrays that hold a batch of any size. The graph itself refuses whatever else is wrong with them."""
        specs = self.layout.signature.inputs
        axes = {spec.name: axis for spec in specs if (axis := self.layout.batch_axis(spec)) is not None}
        if not self._has_batches or any(
            s.name not in arrays or arrays[s.name].ndim != len(s.shape) for s in specs
        ):
            return self.run(arrays)
        counts = {arrays[name].shape[axis] for name, axis in axes.items()}
        ranges = self._batch_ranges(arrays)
        if counts == {0}:
            return {name: np.asarray(each) for name, each in self.of_rows([]).items()}
        if len(counts) > 1 or not ranges or _filled(count := counts.pop(), ranges) == count:
            return self.run(arrays)

        def answers(rows: np.ndarray) -> Arrays:
            outputs = self.run(arrays | {name: arrays[name].take(rows, axis) for name, axis in axes.items()})
            return {n: np.moveaxis(a, self._batch_axis(n, a, len(rows)), 0) for n, a in outputs.items()}

        parts, most = [], max(allowed.max for allowed in ranges)
        for start in range(0, count, most):
            real = min(most, count - start)
            outputs = answers(rows := start + np.arange(_filled(real, ranges)) % real)
            if not self._has_kept_rows_apart and real > 1:
                kept = real // 2  # every other row becomes a copy of the first
                self._require_rows_apart(outputs, answers(np.where(rows == start + kept, rows, start)), kept)
            parts.append({name: array[:real] for name, array in outputs.items()})
        return {
            name: np.moveaxis(np.concatenate([part[name] for part in parts]), 0, self._declared_axis(name))
            for name in parts[0]
        }

    @np.errstate(all="ignore")  # masked scores are infinite
    def _require_rows_apart(self, among_others: Arrays, among_copies: Arrays, row: int) -> None:
        """An axis may be called batch and hold the steps of one series, as PyTorch's LSTM takes them."""
        sway = _QUANTIZED_SWAY if self.is_quantized else _SWAY
        floats = {n: a for n, a in among_others.items() if a.dtype.kind not in "biu" and a.size}
        for name, array in floats.items():
            array, other = array.astype(np.float32), among_copies[name].astype(np.float32)
            if other.shape != array.shape:
                continue  # as many results as the fullest row has
            if np.abs(array[row] - other[row]).mean() > sway * np.abs(array).mean():
                raise ModelError(
                    f"A row's {name} depends on the other rows, so they cannot be split or filled up",
                    "Give as many as one call takes, or widen `dims` and run again.",
                )
        self._has_kept_rows_apart = any((a != a[row]).any() for a in floats.values()) or not floats

    def of_rows(self, rows: Iterable[Row]) -> Answers:
        """Each output with the rows on its first axis, or as a list if its shape depends on the row."""
        answers: dict[str, dict[int, np.ndarray]] = {spec.name: {} for spec in self.layout.signature.outputs}
        for batch in self._batches(rows):
            real = [row.arrays for row in batch.values()]
            size = _filled(len(real), self._batch_ranges(real[0]))
            outputs = self.run(stack([real[at % len(real)] for at in range(size)], self.layout))
            for name, array in outputs.items():
                by_row = np.moveaxis(array, self._batch_axis(name, array, size), 0)
                for (number, row), answer in zip(batch.items(), by_row, strict=False):
                    answers.setdefault(name, {})[number] = self._unpadded(name, answer, row)
        return {name: self._joined(name, [each[n] for n in sorted(each)]) for name, each in answers.items()}

    def _batches(self, rows: Iterable[Row]) -> Iterator[dict[int, Row]]:
        """As in validation, only rows of one shape share a batch: padding changes some models' answers."""
        waiting: dict[object, dict[int, Row]] = {}
        held = 0
        for number, row in enumerate(rows):
            shapes = tuple(array.shape for array in row.arrays.values())
            waiting.setdefault(shapes, {})[number] = row
            held += (size := sum(array.nbytes for array in row.arrays.values()))
            if len(waiting[shapes]) == max(allowed.max for allowed in self._batch_ranges(row.arrays)):
                held -= size * len(waiting[shapes])
                yield waiting.pop(shapes)
            if held > _WAITING_BYTES:
                yield from waiting.values()
                waiting, held = {}, 0
        yield from waiting.values()

    @property
    def _has_batches(self) -> bool:
        """A first axis of another name may be time, and the pieces of a series are not its whole."""
        return isinstance(self.layout.batch_dim, int) or "batch" in str(self.layout.batch_dim).lower()

    def _batch_ranges(self, arrays: Arrays) -> list[DimRange]:
        """Of the profiles that hold the other sizes of these arrays."""
        sizes = self.layout.sizes(Sample(arrays))
        return [
            self.layout.batch_range(profile)
            for profile in self.layout.signature.profiles
            if all(profile[dim].min <= size <= profile[dim].max for dim, size in sizes.items())
        ]

    def _declared(self, name: str) -> Sequence[Axis | None] | None:
        return next((spec.shape for spec in self.layout.signature.outputs if spec.name == name), None)

    def _batch_axis(self, name: str, array: np.ndarray, size: int) -> int:
        declared = self._declared(name) or [None]
        if self.layout.batch_dim in declared:
            return declared.index(self.layout.batch_dim)
        if declared[0] is None and array.shape[:1] == (size,):
            return 0
        raise ModelError(
            f"The output {name} is {shown_shape(array.shape)} for a batch of {size}, so it has no part for "
            "each sample",
            "Call the model with one batch of arrays.",
        )

    def _declared_axis(self, name: str) -> int:
        declared = self._declared(name) or ()
        return declared.index(self.layout.batch_dim) if self.layout.batch_dim in declared else 0

    def _axes_of_one(self, name: str) -> list[Axis | None]:
        declared, at = list(self._declared(name) or ()), self._declared_axis(name)
        return declared[:at] + declared[at + 1 :]

    def _unpadded(self, name: str, answer: np.ndarray, row: Row) -> np.ndarray:
        ends = (
            size_of(axis, row.own_sizes)
            if isinstance(axis, str) and row.own_sizes.keys() >= set(dims_in([axis]))
            else None
            for axis in self._axes_of_one(name)
        )
        return answer[tuple(map(slice, ends))]

    def _joined(self, name: str, answers: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
        """By the declared shape, so that the type does not depend on which rows came together."""
        axes = self._axes_of_one(name)
        rows_vary = any(dim != self.layout.batch_dim for dim in self.layout.signature.profiles[0])
        may_vary = rows_vary and not all(isinstance(axis, int) for axis in axes)
        if may_vary or len({answer.shape for answer in answers}) > 1:
            return answers
        return (
            np.stack(answers) if answers else np.empty([0, *(a if isinstance(a, int) else 0 for a in axes)])
        )


def _filled(count: int, ranges: Iterable[DimRange]) -> int:
    """The smallest batch that holds so many samples, or 0 if none does. The rest of it repeats them."""
    return min((max(count, allowed.min) for allowed in ranges if count <= allowed.max), default=0)
