"""The share of a detector's detections that found their match, over any number of batches.

A detection weighs as much as its score is above the cut: the last place in a full list, and else the
detector's threshold, for which the lowest score seen stands in. So one that rounding moves across the cut
weighs little, and a confident one the most. The cut is put a little lower than it is seen: else any number of
detections could come and go at the lowest score, however high that is.
"""

import numpy as np
from msgspec.structs import replace

from pipeline.runtime.judging.figures import Figures
from pipeline.runtime.judging.matching import Matching, Side

# A near tie looks just like a box that is a little off, so only their number tells the two apart.
_NEAR_TIE_WEIGHT = 0.25
_GRACE = 0.1  # of the range of the scores: an image may have nothing but a detection at the cut
_UNDERCUT = 0.1  # of the score at the cut
_CONFIDENT = 0.5  # below it, a full list may well end among equal scores, of which any may be chosen


class MatchedShare:
    def __init__(self, score_range: tuple[float, float] | None = None) -> None:
        """`score_range` is that of a larger set of samples, which shows the threshold better."""
        self._lowest, self._highest = score_range or (np.inf, -np.inf)
        self._tallies = _Tally(), _Tally()

    def add(self, matching: Matching) -> None:
        for sides in matching.sides:
            scores = np.concatenate([side.scores for side in sides])
            if not scores.size:
                continue
            self._lowest, self._highest = min(self._lowest, scores.min()), max(self._highest, scores.max())
            is_full = len(scores) == 2 * matching.capacity
            last = float(scores.min())
            cut = max(_under(last), min(last, _CONFIDENT)) if is_full and matching.capacity > 1 else None
            for tally, side in zip(self._tallies, sides, strict=True):
                tally.add(side, cut)

    def added_to(self, figures: Figures) -> Figures:
        if not any(tally.detections for tally in self._tallies):
            return replace(figures, matched_share=1.0)
        lowest, highest = float(self._lowest), float(self._highest)
        threshold = _under(lowest)
        grace = _GRACE * (highest - lowest) + lowest - threshold
        share = min(tally.share(threshold, grace) for tally in self._tallies)
        return replace(figures, matched_share=share, score_range=(lowest, highest))


def _under(score: float) -> float:
    return score - _UNDERCUT * abs(score)


class _Tally:
    """One direction. A weight is a pair: a score, and how many times the threshold is yet to be taken off."""

    def __init__(self) -> None:
        self.detections = 0
        self._all, self._lost = np.zeros(2), np.zeros(2)
        self._heaviest_tie = np.full(2, -np.inf)  # above a list's last place, and with the threshold in it

    def add(self, side: Side, last_place: float | None) -> None:
        scores, is_open = side.scores - (last_place or 0), int(last_place is None)
        weights = np.stack([scores, np.full(len(scores), is_open)])
        self.detections += len(scores)
        self._all += weights.sum(axis=1)
        self._lost += weights @ np.where(side.is_near_tie, _NEAR_TIE_WEIGHT, side.is_lost)
        self._heaviest_tie[is_open] = scores[side.is_near_tie].max(initial=self._heaviest_tie[is_open])

    def share(self, threshold: float, grace: float) -> float:
        """One near tie is free, since a few images may well have one."""
        total, lost = (score - times * threshold for score, times in (self._all, self._lost))
        lost -= grace + _NEAR_TIE_WEIGHT * max(0, *(self._heaviest_tie - (0, threshold)))
        return float(1 - lost / total) if total > 0 and lost > 1e-9 else 1.0
