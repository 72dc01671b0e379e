"""Stacking samples into batches that lie within a profile."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, cycle, islice

import numpy as np

from pipeline.conversion.data.batches.spool import Parked, digest_of_arrays
from pipeline.core.batches import Arrays, Batch
from pipeline.runtime.preprocess.layout import Layout, Sample
from pipeline.runtime.preprocess.stacking import Padding, stack


def stretched(array: np.ndarray, shape: Sequence[int], keep_ends: bool = False) -> np.ndarray:
    """Cut, or repeated from its start, on each axis."""
    for axis, (have, size) in enumerate(zip(array.shape, shape, strict=True)):
        if have == size:
            continue
        positions = np.arange(size) % have
        if keep_ends and have > 2 and size > 1:
            positions = np.r_[0, 1 + np.arange(size - 2) % (have - 2), have - 1]
        array = np.take(array, positions, axis)
    return array


def samples_a_batch(samples: int, size: int) -> int:
    """A set is never one batch alone, since an output with no batch axis only varies from call to call."""
    return size if samples > size else (samples + 1) // 2


def batches(samples: Iterable[Parked], layout: Layout, padding: Padding) -> Iterator[Batch]:
    return (batch for batch, _ in batches_with_samples(samples, layout, padding))


def batches_with_samples(
    samples: Iterable[Parked], layout: Layout, padding: Padding
) -> Iterator[tuple[Batch, list[Parked]]]:
    """Only samples of one shape share a batch, so no sample's padding depends on the others."""
    groups: dict[object, list[Parked]] = {}
    for position, parked in enumerate(samples):
        sample = parked.load()
        groups.setdefault(_group(sample, layout) if sample.stackable else position, []).append(parked)
    names = map(str, count())
    for group in groups.values():
        first = group[0].load()
        if not first.stackable:
            yield Batch(next(names), first.arrays, count=1, size=1), group
            continue
        profile, sizes = layout.placed(layout.sizes(first))
        allowed = layout.batch_range(profile)
        step = samples_a_batch(len(group), allowed.opt) if len(groups) == 1 else allowed.opt
        for start in range(0, len(group), step):
            own = group[start : start + step]
            rows = [_fitted(parked.load(), sizes, layout, padding) for parked in own]
            size = max(len(rows), allowed.min)
            yield Batch(next(names), stack(list(islice(cycle(rows), size)), layout), len(rows), size), own


def digest_in_batch(parked: Parked, layout: Layout, padding: Padding) -> bytes:
    """Of the sample as its batch will hold it, which may be cut or padded."""
    if not (sample := parked.load()).stackable:
        return parked.digest
    return digest_of_arrays(_fitted(sample, layout.placed(layout.sizes(sample))[1], layout, padding).values())


def rows_of(batch: Batch, layout: Layout) -> list[Arrays]:
    """Its real samples, each with a batch axis of size 1."""
    if batch.size == 1:
        return [batch.arrays]
    axes = {spec.name: layout.batch_axis(spec) for spec in layout.signature.inputs}
    return [
        {
            name: batch.arrays[name] if axis is None else batch.arrays[name].take([row], axis)
            for name, axis in axes.items()
        }
        for row in range(batch.count)
    ]


def _group(sample: Sample, layout: Layout) -> object:
    profile, sizes = layout.placed(layout.sizes(sample))
    shared = (sample.arrays[spec.name] for spec in layout.signature.inputs if layout.batch_axis(spec) is None)
    return tuple(profile.items()), tuple(sizes.items()), digest_of_arrays(shared)


def _fitted(sample: Sample, sizes: Mapping[str, int], layout: Layout, padding: Padding) -> Arrays:
    return {
        spec.name: padding.fit(spec.name, sample.arrays[spec.name], layout.shape_of_one(spec, sizes))
        for spec in layout.signature.inputs
    }
