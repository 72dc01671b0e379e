"""A batch for each corner of each profile: the minimum, optimum and maximum shapes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle

from pipeline.conversion.data.batches.batching import stretched
from pipeline.conversion.data.batches.spool import Parked
from pipeline.conversion.data.readers.spread import spread
from pipeline.conversion.data.stand_ins import StandIns
from pipeline.core.batches import Arrays, Batch
from pipeline.runtime.preprocess.layout import Layout, Sample
from pipeline.runtime.preprocess.stacking import Padding, stack

_SEED = 1000  # apart from the seeds of random validation batches


def corner_batches(
    samples: Sequence[Parked], layout: Layout, padding: Padding, stand_ins: StandIns
) -> Iterator[Batch]:
    """Made from samples from all over the set, cut or repeated to size; made up where there are none."""
    for seed, (name, sizes) in enumerate(layout.signature.cases(), _SEED):
        size = layout.batch_size(sizes)
        # A full row reaches the last position, and a short one shows that the mask works.
        last = "short" if size > 1 or name.endswith("opt") else "full"
        if not samples:
            arrays = stand_ins.batch(sizes, seed)
            for padded, value in padding.values.items() if last == "short" else ():
                arrays[padded][-1, ..., _short(arrays[padded].shape[-1]) :] = value
        elif samples[0].load().stackable:
            roles = [*["full", *["own"] * size][: size - 1], last]
            chosen = [samples[position] for position in spread(len(samples), size, seed)]
            pairs = zip(cycle(chosen), roles, strict=False)
            arrays = stack(
                [_row(parked.load(), role, sizes, layout, padding) for parked, role in pairs], layout
            )
        else:
            arrays, size = _whole_call(samples, sizes, layout) or stand_ins.batch(sizes, seed), 1
        yield Batch(name, stand_ins.acceptable(arrays), count=size, size=size)


def _short(length: int) -> int:
    return max(length * 3 // 4, 1)


def _whole_call(samples: Sequence[Parked], sizes: Mapping[str, int], layout: Layout) -> Arrays | None:
    """Such inputs may index one another, as a graph's edges do its nodes, so they cannot be cut."""
    calls = (sample for parked in samples if not (sample := parked.load()).stackable)
    return next((sample.arrays for sample in calls if layout.sizes(sample) == sizes), None)


def _row(sample: Sample, role: str, sizes: Mapping[str, int], layout: Layout, padding: Padding) -> Arrays:
    row = {}
    for spec in layout.signature.inputs:
        array, shape = sample.arrays[spec.name], layout.shape_of_one(spec, sizes)
        if spec.name in padding.values and role != "full":
            room = shape[-1] if role == "own" else _short(shape[-1])
            shortened = stretched(array, (*shape[:-1], min(array.shape[-1], room)), padding.is_text)
            row[spec.name] = padding.fit(spec.name, shortened, shape)
        else:
            row[spec.name] = stretched(array, shape, padding.is_text)
    return row
