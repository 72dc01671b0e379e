"""The size at which an image goes into a model whose height and width have a range."""

import math
from collections.abc import Sequence

from pipeline.core.signature import DimRange


def clamped(size: Sequence[float], ranges: Sequence[DimRange]) -> list[int]:
    return [min(max(round(side), r.min), r.max) for side, r in zip(size, ranges, strict=True)]


def size_within(size: Sequence[int], ranges: Sequence[DimRange]) -> list[int]:
    """Its own height and width if they fit. Else the usual area, in its own proportions where they allow."""
    if clamped(size, ranges) == list(size):
        return list(size)
    sides = list(zip(size, ranges, strict=True))
    usual = math.sqrt(math.prod(r.opt / side for side, r in sides))
    least, most = max(r.min / side for side, r in sides), min(r.max / side for side, r in sides)
    return clamped([side * min(max(usual, least), most) for side in size], ranges)
