"""The samples on which choices of precision are tried out, with the float graph's outputs for them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.conversion.data.batches.spool import digest_of_arrays
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.rebatch import Rebatcher
from pipeline.core.batches import Arrays, Batch, Run, read_batches, write_batches
from pipeline.core.labels import read_labels, write_labels
from pipeline.runtime.judging.comparison import Comparison
from pipeline.runtime.judging.figures import MIN_COSINE_VALUES
from pipeline.runtime.judging.signal import Yardstick

_TRIAL_WORK = 2e10  # multiply-accumulates
_OUTPUT_VALUES_HELD = 1 << 25  # a language model's logits would fill the memory


@dataclass(frozen=True)
class Question(Batch):
    """A batch that remembers its inputs and labels, also once its arrays are the outputs."""

    inputs: Arrays
    labels: Sequence[Any]  # None for a sample that has none

    @classmethod
    def of(cls, batch: Batch, labels: Sequence[Any]) -> "Question":
        return cls(batch.name, batch.arrays, batch.count, batch.size, batch.arrays, labels)


def with_labels(
    batches: Iterable[Batch], origin: Iterable[Batch], labels: Iterable[Sequence[Any]], rebatcher: Rebatcher
) -> list[Question]:
    """`batches` hold samples of `origin` in any order. `labels` is empty, or has a list for each of those."""

    def digests(batch: Batch) -> list[Any]:
        return [digest_of_arrays(sample.arrays.values()) for sample in rebatcher.samples(batch)]

    known: dict[Any, Any] = {}
    for own, batch in zip(labels, origin, strict=False):
        known |= dict(zip(digests(batch), own, strict=False))
    return [Question.of(batch, [known.get(digest) for digest in digests(batch)]) for batch in batches]


@dataclass(frozen=True)
class Rehearsal:
    """Batches of inputs, each with the batch of outputs at its index. Only a corner's has a name."""

    inputs: Sequence[Batch]
    expected: Sequence[Batch]

    @property
    def samples(self) -> int:
        return sum(batch.count for batch in self.inputs if not batch.name)

    @property
    def is_narrow(self) -> bool:
        """Whether an output is a few numbers, of which one sample says little."""
        first = self.expected[0]
        return any(array.size < MIN_COSINE_VALUES * first.size for array in first.arrays.values())

    @cached_property
    def yardsticks(self) -> dict[str, Yardstick]:
        comparison = Comparison()
        for batch in self.first(self.samples).expected:
            comparison.add(batch.arrays, batch)
        return comparison.yardsticks()

    def few(self, ranges: Ranges, least: int = 8) -> int:
        """How many samples tell a better choice from a worse: more where they are cheap, or say little."""
        return max(least * (4 if self.is_narrow else 1), int(_TRIAL_WORK / 4 / _work_of_a_sample(ranges)))

    def first(self, samples: int, corners: Iterable[str] = ()) -> "Rehearsal":
        """The first batches that hold this many samples, and the named corners."""
        ordinary = [index for index, batch in enumerate(self.inputs) if not batch.name]
        counts = np.cumsum([self.inputs[index].count for index in ordinary])
        kept = ordinary[: int(np.searchsorted(counts, samples)) + 1]
        names = set(corners)
        kept += [index for index, batch in enumerate(self.inputs) if batch.name and batch.name in names]
        return Rehearsal([self.inputs[index] for index in kept], [self.expected[index] for index in kept])

    def against(self, outputs: Sequence[Arrays]) -> "Rehearsal":
        """The same inputs, with other outputs to be compared with."""
        pairs = zip(self.inputs, outputs, strict=True)
        return Rehearsal(self.inputs, [replace(batch, arrays=arrays) for batch, arrays in pairs])

    def save(self, folder: Path) -> None:
        write_batches(folder / "inputs", self.inputs)
        write_batches(folder / "expected", self.expected)
        for position, batch in enumerate(self.inputs):
            if isinstance(batch, Question):
                write_labels(folder / "labels", position, batch.labels)

    @classmethod
    def load(cls, folder: Path) -> "Rehearsal":
        pairs = zip_longest(read_batches(folder / "inputs"), read_labels(folder / "labels"))
        inputs = [Question.of(batch, labels or [None] * batch.count) for batch, labels in pairs]
        return cls(inputs, ()).against([batch.arrays for batch in read_batches(folder / "expected")])


def rehearse(
    run: Run, batches: Iterable[Batch], corners: Iterable[Batch], rebatcher: Rebatcher, ranges: Ranges
) -> Rehearsal:
    """64 samples, and up to 256 where they are cheap. `run` is the float graph."""
    affordable = _TRIAL_WORK / _work_of_a_sample(ranges)
    inputs = rebatcher.batches(rebatcher.subset(batches, int(min(max(affordable, 64), 256))))
    outputs = list(_while_they_fit(run, inputs))
    inputs = inputs[: len(outputs)]
    usual_size = sum(map(_size, inputs)) / sum(batch.size for batch in inputs)
    for corner in corners:
        rows = affordable * usual_size / max(_size(corner) / corner.size, 1)
        inputs.append(rebatcher.thinned(corner, int(max(rows, 2))))
        outputs.append(run(inputs[-1].arrays))
    return Rehearsal(inputs, ()).against(outputs)


def _while_they_fit(run: Run, batches: Sequence[Batch]) -> Iterator[Arrays]:
    samples = values = 0
    for batch in batches:
        if samples >= 8 and values >= _OUTPUT_VALUES_HELD:
            return
        outputs = run(batch.arrays)
        samples, values = samples + batch.count, values + sum(array.size for array in outputs.values())
        yield outputs


def _size(batch: Batch) -> int:
    return sum(array.size for array in batch.arrays.values())


def _work_of_a_sample(ranges: Ranges) -> float:
    return max(sum(ranges.multiply_accumulates.values()) / max(ranges.samples, 1), 1)
