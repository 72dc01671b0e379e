"""A random choice from a stream of samples whose length is not known, and may have no end."""

import heapq
import math
import random
from collections.abc import Callable
from typing import IO

import numpy as np

from pipeline.conversion.data.batches.spool import Parked, park
from pipeline.conversion.data.records import Noted
from pipeline.runtime.preprocess.layout import Sample

_SIGMAS = 6  # a correlation this far from none is not chance


class Reservoir:
    """Every sample has a random rank, and the lowest ranks are kept.

    The gap to the next sample that will be kept is drawn ahead, so the others need not be made at all.
    """

    def __init__(self, limit: int, spool: IO[bytes]) -> None:
        self.seen = 0
        self.sample_bytes = 1  # of the last one kept
        self._limit = limit
        self._spool = spool
        self._generator = random.Random(0)
        self._kept: list[tuple[float, int, Parked]] = []  # a heap, by negated rank
        self._next = 0

    def passes_over(self, count: int) -> bool:
        """Whether none of the next `count` samples is wanted. If so, they count as seen."""
        if self.seen + count > self._next:
            return False
        self.seen += count
        return True

    def offer(self, make: Callable[[], Sample], noted: Noted | None = None) -> None:
        if self.passes_over(1):
            return
        sample = make()
        self.sample_bytes = max(sum(array.nbytes for array in sample.arrays.values()), 1)
        bar = -heapq.heappop(self._kept)[0] if len(self._kept) == self._limit else 1
        parked = park(sample, self._spool, noted)
        heapq.heappush(self._kept, (-bar * self._generator.random(), self.seen, parked))
        self._next = self.seen = self.seen + 1
        if len(self._kept) == self._limit:
            self._next += int(math.log1p(-self._generator.random()) / math.log1p(self._kept[0][0]))

    def samples(self) -> list[Parked]:
        """In the order in which they came."""
        return [parked for _, _, parked in sorted(self._kept, key=lambda kept: kept[1])]

    def drifts(self) -> bool:
        """Whether an input's level, scale or length rises or falls along the stream, as in sorted data."""
        samples = (parked.load().arrays.values() for parked in self.samples())
        figures = [[(a.mean(dtype=float), a.std(dtype=float), a.size) for a in arrays] for arrays in samples]
        for column in np.reshape(figures, (len(figures), -1)).T:
            ranks = np.asarray(np.searchsorted(np.sort(column), column), float)
            correlation = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] if ranks.any() else 0
            if abs(correlation) * math.sqrt(len(ranks)) > _SIGMAS:
                return True
        return False
