"""Taking batches apart into samples, and putting samples together into calls that the graph accepts."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice

import numpy as np

from pipeline.conversion.data.batches.spool import digest_of_arrays
from pipeline.core.batches import Arrays, Batch
from pipeline.core.signature import Signature
from pipeline.runtime.preprocess.layout import Layout, Sample
from pipeline.runtime.preprocess.stacking import stack

# Small calls keep activations in the CPU's cache, and memory flat whatever the zoo's batch size.
_INPUT_VALUES_IN_A_CALL = 1 << 11


class Rebatcher:
    def __init__(self, signature: Signature) -> None:
        self._layout = Layout(signature)
        self._axes = {spec.name: self._layout.batch_axis(spec) for spec in signature.inputs}

    def weighted_calls(self, batch: Batch) -> Iterator[tuple[Arrays, float]]:
        """Calls whose weighted sum counts each real sample of the batch once.

        Inner tensors may have samples on any axis, so filler cannot be sliced away there. It is made of
        copies of one sample instead, and a call that holds only that sample takes its share out again.
        """
        samples = self.samples(batch)
        least, most = self._call_sizes(samples[0])
        for start in range(0, len(samples), most):
            rows = samples[start : start + most]
            filler = max(least - len(rows), 0)
            yield self._stack([*rows, *[rows[0]] * filler]), 1
            if filler:
                yield self._stack([rows[0]] * least), -filler / least

    def subset(self, batches: Iterable[Batch], count: int) -> list[Sample]:
        """At most `count` samples, picked and ordered by their content: order and batching have no say."""
        samples = (sample for batch in batches for sample in self.samples(batch))
        copies = (Sample({k: v.copy() for k, v in s.arrays.items()}, s.stackable) for s in samples)
        return heapq.nsmallest(count, copies, key=lambda sample: digest_of_arrays(sample.arrays.values()))

    def batches(self, samples: Sequence[Sample]) -> list[Batch]:
        groups: dict[tuple, list[Sample]] = {}
        for sample in samples:
            groups.setdefault(self._kind(sample), []).append(sample)
        batches = []
        for alike in groups.values():
            least, most = self._call_sizes(alike[0])
            for start in range(0, len(alike), most):
                rows = alike[start : start + most]
                size = max(len(rows), least)
                batches.append(Batch("", self._stack(list(islice(cycle(rows), size))), len(rows), size))
        return batches

    def thinned(self, batch: Batch, most: int) -> Batch:
        """With fewer samples, if it may have. The last stays, since a corner's is the padded one."""
        samples = self.samples(batch)
        most = max(most, self._call_sizes(samples[0])[0])
        if len(samples) <= most:
            return batch
        return Batch(batch.name, self._stack([*samples[: most - 1], samples[-1]]), most, most)

    def samples(self, batch: Batch) -> list[Sample]:
        axes = {name: axis for name, axis in self._axes.items() if axis is not None}
        if not axes or any(batch.arrays[name].shape[axis] != batch.size for name, axis in axes.items()):
            return [Sample(batch.arrays, stackable=False)]
        rows = {name: np.split(batch.arrays[name], batch.size, axis) for name, axis in axes.items()}
        return [Sample(batch.arrays | {name: rows[name][i] for name in rows}) for i in range(batch.count)]

    def _kind(self, sample: Sample) -> tuple:
        """Equal for samples that may share a call."""
        shared = (sample.arrays[name] for name, axis in self._axes.items() if axis is None)
        return sample.stackable, *(array.shape for array in sample.arrays.values()), digest_of_arrays(shared)

    def _call_sizes(self, sample: Sample) -> tuple[int, int]:
        """The fewest and the most samples like this one in a call."""
        if not sample.stackable:
            return 1, 1
        allowed = self._layout.batch_range(self._layout.placed(self._layout.sizes(sample))[0])
        fitting = _INPUT_VALUES_IN_A_CALL // max(sum(array.size for array in sample.arrays.values()), 1)
        return allowed.min, min(max(fitting, allowed.min), allowed.max)

    def _stack(self, rows: Sequence[Sample]) -> Arrays:
        return stack([row.arrays for row in rows], self._layout) if len(rows) > 1 else rows[0].arrays
