"""The metrics that score a model on its task, and how far one score fell from another."""

from dataclasses import dataclass
from typing import Literal

MetricName = Literal[
    "accuracy",
    "top5",
    "f1",
    "auc",
    "log_loss",
    "rmse",
    "spearman",
    "token_f1",
    "mean_iou",
    "map",
    "wer",
    "retrieval_overlap",
]

_WORTH_TELLING = 0.01  # of a metric's scale, where the user has set no limit


@dataclass(frozen=True)
class MetricTraits:
    higher_is_better: bool = True
    needs_labels: bool = True
    libraries: tuple[str, ...] = ("scikit-learn", "scipy")  # whose versions can change a score


METRICS: dict[MetricName, MetricTraits] = {
    "accuracy": MetricTraits(),
    "top5": MetricTraits(),
    "f1": MetricTraits(),
    "auc": MetricTraits(),
    "log_loss": MetricTraits(higher_is_better=False),
    "rmse": MetricTraits(higher_is_better=False),
    "spearman": MetricTraits(),
    "token_f1": MetricTraits(libraries=("seqeval", "scikit-learn", "scipy")),
    "mean_iou": MetricTraits(),
    "map": MetricTraits(libraries=("pycocotools", "scipy")),
    "wer": MetricTraits(higher_is_better=False, libraries=("jiwer", "transformers", "scipy")),
    "retrieval_overlap": MetricTraits(needs_labels=False),
}


@dataclass(frozen=True)
class Marks:
    score: float
    guess: float | None  # the best that a model which knows nothing would score, where the labels show it


@dataclass(frozen=True)
class Drop:
    """Two scores on the same samples."""

    score: float
    reference_score: float
    drop: float  # positive is worse, whichever way the metric runs
    low: float  # this and the next are its 95% confidence interval
    high: float
    samples: int
    scale: float = 1.0  # 1 for a share, and the size of the score for a metric that has units

    def is_conclusive(self, limit: float | None = None) -> bool:
        """Whether the samples tell on which side of the limit the drop lies."""
        if limit is None:
            return self.low > 0 or self.high <= _WORTH_TELLING * self.scale
        return not self.low <= limit < self.high
