"""Whether Triton may join the requests of several callers along axis 0."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import numpy as np

from pipeline.core.backends import TRAITS
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Profile, dims_in, is_sum
from pipeline.operations.triton.interface import Interface
from pipeline.runtime.checkout import Checkout
from pipeline.runtime.golden_cases import GoldenCase

# As shares of a row's largest value. In another place a row may be summed in another order, and round anew.
_IN_ITS_PLACE = 1e-4
_IN_ANOTHER_PLACE = 0.05


def max_batch_size(release: Checkout, graph: str, interface: Interface, cases: Sequence[GoldenCase]) -> int:
    """Zero, for no batching, unless any requests that are right alone are also right together."""
    batch = _batch_dim(interface, cases)
    if batch is None:
        return 0
    profiles = release.manifest.graphs[graph].signature.profiles
    largest = largest_merge(profiles, batch, dims_in(a for spec in interface.inputs for a in spec.shape[1:]))
    # The TensorRT backend turns dynamic batching on by itself. With the other, that is the user's choice.
    merges_unasked = largest > 1 and TRAITS[release.manifest.backend].builds
    return 0 if merges_unasked and not _keeps_rows_apart(release, graph, cases) else largest


def _batch_dim(interface: Interface, cases: Sequence[GoldenCase]) -> str | None:
    """The dim that is axis 0 of every input and output, and no other axis."""
    inputs, outputs = interface.inputs, interface.outputs
    batch = inputs[0].shape[0] if inputs and inputs[0].shape else None
    if not isinstance(batch, str) or is_sum(batch):
        return None
    if any(spec.shape[:1] != (batch,) for spec in inputs) or any(
        batch in dims_in(spec.shape[1:]) for spec in (*inputs, *outputs)
    ):
        return None
    sizes = [tuple(case.inputs[inputs[0].name].shape[:1]) for case in cases]
    for spec in outputs:
        if not (spec.shape and isinstance(spec.shape[0], str)):
            return None
        # A graph often calls an output's batch axis something else; the cases then show what it is.
        follows = [tuple(case.outputs[spec.name].shape[:1]) for case in cases] == sizes
        if not (follows and (spec.shape[0] == batch or len(set(sizes)) > 1)):
            return None
    return batch


def largest_merge(profiles: Sequence[Profile], batch: str, others: Sequence[str]) -> int:
    """The largest batch, or zero if requests that the profiles take can add up to one that they do not.

    Triton joins requests whose other dims are equal, and has one limit for all sizes of those.
    """
    largest = _reach((profile[batch] for profile in profiles), start=1)
    # Which profiles take a size changes only at these.
    edges = [{size for p in profiles for size in (p[dim].min, p[dim].max + 1)} for dim in others]
    for sizes in product(*edges):
        ranges = [
            profile[batch]
            for profile in profiles
            if all(profile[d].min <= size <= profile[d].max for d, size in zip(others, sizes, strict=True))
        ]
        if ranges and _reach(ranges, start=min(bounds.min for bounds in ranges)) != largest:
            return 0
    return largest


def _reach(ranges: Iterable[DimRange], start: int) -> int:
    """The largest size, or zero if one between `start` and that is missing."""
    reach = start - 1
    for bounds in sorted(ranges, key=lambda bounds: bounds.min):
        if bounds.min > reach + 1:
            return 0
        reach = max(reach, bounds.max)
    return reach


def _keeps_rows_apart(release: Checkout, graph: str, cases: Sequence[GoldenCase]) -> bool:
    """Whether a row's answer was seen to depend neither on its neighbour nor on its place."""
    by_size = sorted(cases, key=lambda case: sum(array[:1].size for array in case.inputs.values()))
    pair = next(filter(None, (_two_rows(case.inputs) for case in by_size)), None)
    if pair is None:
        return False
    try:
        with release.runner(graph, emulated=True) as run:
            together, firsts, seconds = (
                run({name: array[rows] for name, array in pair.items()}) for rows in ([0, 1], [0, 0], [1, 1])
            )
    except ModelError:  # a CPU has no plugins
        return False
    return all(
        _same(rows[0], firsts[name][0], _IN_ITS_PLACE)
        and _same(rows[-1], seconds[name][-1], _IN_ITS_PLACE)
        and _same(rows[0], firsts[name][-1], _IN_ANOTHER_PLACE)
        for name, rows in together.items()
    )


def _two_rows(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    """The first row and one that differs from it."""
    batched = {name: array for name, array in inputs.items() if array.ndim}
    for row in range(1, min(map(len, batched.values()))):
        if not all(np.array_equal(array[0], array[row]) for array in batched.values()):
            return {name: array[[0, row]] for name, array in batched.items()}
    return None


def _same(one: np.ndarray, other: np.ndarray, share: float) -> bool:
    one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
    margin = share * np.abs(one[np.isfinite(one)]).max(initial=0)
    return one.shape == other.shape and np.allclose(one, other, rtol=0, atol=margin, equal_nan=True)
