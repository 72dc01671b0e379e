"""A tolerance as plain data: what the gate holds figures to, and what a manifest records."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricBounds:
    """For the value of the user's own metric."""

    min: float | None = None
    max: float | None = None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The keys of a zoo's `tolerance` for one precision, without the code of its metric."""

    min_cosine: float
    max_relative_error: float
    max_signal_error: float | None = None  # None only for a release from before the signal was measured
    min_decisive_agreement: float
    min_top1_agreement: float | None = None
    min_matched_share: float | None = None  # None only for a release from before boxes were matched
    max_kl: float | None = None  # None unless the model generates
    by_kl_alone: bool = False  # the limits above `max_kl` do not apply: other outputs need only be finite
    search: bool = True
    min_quantized_share: float = 0.5
    metric: MetricBounds | None = None
