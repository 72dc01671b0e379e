"""How much worse a variant may get between two runs before it counts as a regression."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    # Growth, as a share of the earlier figure.
    error: float = 0.25
    signal: float = 0.25
    size: float = 0.10
    latency: float = 0.25
    score: float = 0.01  # how much worse the task score may get, as such a share
    # A drop, in the figure's own units.
    cosine: float = 0.002
    top1: float = 0.02
