"""A variant's score on the user's task, as a manifest and a report hold it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    metric: str  # its name, or that of the user's function
    higher_is_better: bool
    score: float
    reference_score: float  # PyTorch's, on the same samples
    drop: float  # positive is worse, whichever way the metric runs
    drop_low: float  # these two are its 95% confidence interval
    drop_high: float
    is_conclusive: bool  # whether the samples were enough to tell
    samples: int
    samples_available: int | None  # None where the data does not say how much of it there is
    scored_on: str | None  # where the artifact ran. None if a CPU emulated its graph.
    basis: str  # a digest of the samples, the labels and the metric. Scores compare only where it is equal.
