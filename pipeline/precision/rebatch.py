"""Taking batches apart into samples, and putting samples together into calls that the graph accepts."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.tensors.batches import Arrays, Batch
from pipeline.tensors.signature import Signature

# Small calls keep activations in the CPU's cache, and memory flat whatever the zoo's batch size.
_INPUT_VALUES_IN_A_CALL = 1 << 11


class Rebatcher:
    def __init__(self, signature: Signature) -> None:
        self._leading = {spec.name: spec.shape[0] for spec in signature.inputs if spec.shape}
        self._profiles = signature.profiles

    def weighted_calls(self, batch: Batch) -> Iterator[tuple[Arrays, float]]:
        """Calls whose weighted sum counts each real sample of the batch once.

        Inner tensors may have samples on any axis, so filler cannot be sliced away there. It is made of
        copies of one sample instead, and a call that holds only that sample takes its share out again.
        """
        least = self._least_size(batch)
        for rows in self._groups(batch, least):
            filler = max(least - len(rows), 0)
            yield self._take(batch, [*rows, *[rows[0]] * filler]), 1
            if filler:
                yield self._take(batch, [rows[0]] * least), -filler / least

    def _groups(self, batch: Batch, least: int) -> Iterator[range]:
        values = sum(batch.arrays[name].size for name in self._per_sample(batch)) // batch.size
        step = max(least, _INPUT_VALUES_IN_A_CALL // max(values, 1))
        return (range(start, min(start + step, batch.count)) for start in range(0, batch.count, step))

    def _per_sample(self, batch: Batch) -> list[str]:
        return [name for name, array in batch.arrays.items() if array.shape[:1] == (batch.size,)]

    def _least_size(self, batch: Batch) -> int:
        """The fewest samples in a call."""
        dims = {self._leading[name] for name in self._per_sample(batch)}
        if len(dims) != 1 or isinstance(dim := dims.pop(), int):
            return batch.size
        return max(1, min(profile[dim].min for profile in self._profiles))

    def _take(self, batch: Batch, rows: Sequence[int]) -> Arrays:
        return batch.arrays | {name: np.take(batch.arrays[name], rows, 0) for name in self._per_sample(batch)}
