"""A batch for each corner of each profile: the minimum, optimum and maximum shapes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice

import numpy as np

from pipeline.samples.batching import Padding, stack
from pipeline.samples.layout import Layout, Sample
from pipeline.samples.spool import Parked
from pipeline.tensors.batches import Arrays, Batch
from pipeline.tensors.made_up import made_up_array, made_up_inputs

_SEED = 1000  # apart from the seeds of random validation batches


def corner_batches(samples: Sequence[Parked], layout: Layout, padding: Padding) -> Iterator[Batch]:
    """Made from the samples, cut or repeated to size; made up where there are none."""
    for seed, (name, sizes) in enumerate(layout.signature.cases(), _SEED):
        if samples and not samples[0].load().stackable:
            yield Batch(name, _whole_call(samples, sizes, layout, seed), count=1, size=1)
            continue
        size = layout.batch_size(sizes)
        chosen = (
            (parked.load() for parked in islice(cycle(samples), size))
            if samples
            else (_made_up_sample(sizes, layout, seed * size + row) for row in range(size))
        )
        # A full row reaches the last position, and a short one shows that the mask works.
        roles = (
            ["full", *["own"] * (size - 2), "short"] if size > 1 else ["short" if "opt" in name else "full"]
        )
        rows = [
            _row(sample, role, sizes, layout, padding) for sample, role in zip(chosen, roles, strict=True)
        ]
        yield Batch(name, stack(rows, layout), count=size, size=size)


def _made_up_sample(sizes: Mapping[str, int], layout: Layout, seed: int) -> Sample:
    specs = layout.signature.inputs
    return Sample({spec.name: made_up_array(spec, layout.shape_of_one(spec, sizes), seed) for spec in specs})


def _whole_call(samples: Sequence[Parked], sizes: Mapping[str, int], layout: Layout, seed: int) -> Arrays:
    """Such inputs may index one another, as a graph's edges do its nodes, so they cannot be cut."""
    calls = (sample for parked in samples if not (sample := parked.load()).stackable)
    fitting = next((sample.arrays for sample in calls if layout.sizes(sample) == sizes), None)
    return fitting or made_up_inputs(layout.signature, sizes, seed)


def _row(sample: Sample, role: str, sizes: Mapping[str, int], layout: Layout, padding: Padding) -> Arrays:
    row = {}
    for spec in layout.signature.inputs:
        array, shape = sample.arrays[spec.name], layout.shape_of_one(spec, sizes)
        if spec.name in padding.values and role != "full":
            room = shape[-1] if role == "own" else max(shape[-1] * 3 // 4, 1)
            shortened = _stretched(array, (*shape[:-1], min(array.shape[-1], room)), padding.is_text)
            row[spec.name] = padding.fit(spec.name, shortened, shape)
        else:
            row[spec.name] = _stretched(array, shape, padding.is_text)
    return row


def _stretched(array: np.ndarray, shape: Sequence[int], keep_ends: bool) -> np.ndarray:
    """Cut, or repeated from its start, on each axis."""
    for axis, (have, size) in enumerate(zip(array.shape, shape, strict=True)):
        if have == size:
            continue
        positions = np.arange(size) % have
        if keep_ends and have > 2 and size > 1:
            positions = np.r_[0, 1 + np.arange(size - 2) % (have - 2), have - 1]
        array = np.take(array, positions, axis)
    return array
