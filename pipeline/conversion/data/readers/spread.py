"""Choosing records from all over a source whose size is known: the same ones every time."""

import random
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipeline.conversion.data.records import Record

# Times the records wanted. Each further round makes up for rows that had no text or no label.
_ROUNDS = (1, 2, 16, 256)


class Part(NamedTuple):
    """A file, or anything else whose records can be read by their positions, in rising order."""

    size: int
    read: Callable[[Sequence[int]], Iterable[Record]]


def spread(size: int, count: int, seed: int = 0) -> list[int]:
    """A position from each of `count` equal stretches of `range(size)`, or all of it.

    Each lies at random within its stretch, since even steps would meet one phase of periodic data.
    """
    if size <= count:
        return list(range(size))
    generator = random.Random(seed)
    return [generator.randrange(n * size // count, (n + 1) * size // count) for n in range(count)]


def records_across(
    parts: Sequence[Part], count: int, is_useless: Callable[[Record], bool] = lambda _: False
) -> Iterator[Record]:
    """At least `count` records of use where there are as many, and seldom more."""
    taken: list[set[int]] = [set() for _ in parts]
    found = useless = 0
    for times in _ROUNDS:
        quotas = _quotas([part.size for part in parts], count * times)
        for number, (part, quota) in enumerate(zip(parts, quotas, strict=True)):
            if fresh := sorted(set(spread(part.size, quota, seed=number)) - taken[number]):
                taken[number].update(fresh)
                for record in part.read(fresh):
                    useless += is_useless(record)
                    found += 1
                    yield record
        if found - useless >= count or found == useless >= count:
            return


def _quotas(sizes: Sequence[int], count: int) -> list[int]:
    """By size, after one for each part if that leaves enough: a small file may hold the hard cases."""
    firsts = [int(size > 0 and 2 * len(sizes) <= count) for size in sizes]
    starts = [0, *accumulate(size - first for size, first in zip(sizes, firsts, strict=True))]
    positions = spread(starts[-1], count - sum(firsts))
    return [
        first + bisect_left(positions, end) - bisect_left(positions, start)
        for first, (start, end) in zip(firsts, pairwise(starts), strict=True)
    ]
