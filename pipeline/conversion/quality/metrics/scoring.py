"""A metric as the field of a stage. The libraries that compute it are imported only where the stage runs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pipeline.conversion.checkpoint.adapters.files import only
from pipeline.core.task_metrics import METRICS, MetricName
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.conversion.quality.metrics.scorer import Scorer

_TAGS_FILE = "labels.json"
_CTC_FILES = (
    "vocab.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)


@dataclass(frozen=True)
class Scoring:
    metric: MetricName | Code
    output: str | None = None
    higher_is_better: bool = True  # read only for the user's own function
    assets: Artifact = field(default_factory=Artifact)  # what turns the model's numbers into tags or text
    sorted_classes: int | None = None  # how many, if the labels are names that were numbered by sorting

    def reading(self, assets: Artifact, source: Artifact) -> Self:
        """With the files that it needs of a graph's `assets/` and of the checkpoint, and no others."""
        if self.metric == "token_f1":
            return replace(self, assets=only(assets, _TAGS_FILE))
        return replace(self, assets=only(source, *_CTC_FILES)) if self.metric == "wer" else self

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("scipy",) if isinstance(self.metric, Code) else METRICS[self.metric].libraries

    @contextmanager
    def load(self, workspace: Workspace) -> "Iterator[Scorer]":
        from pipeline.conversion.quality.metrics.own import OwnMetric

        if isinstance(self.metric, Code):
            with self.metric.load(workspace) as function:
                name = self.metric.entry.rpartition(":")[2]
                yield OwnMetric(name, self.higher_is_better, self.output, function=function)
        else:
            assets = workspace.open(self.assets) if self.assets.files else None
            yield scorer_for(self.metric, self.output, assets, self.sorted_classes)


def scorer_for(
    metric: MetricName,
    output: str | None = None,
    assets: Path | None = None,
    sorted_classes: int | None = None,
) -> "Scorer":
    from pipeline.conversion.quality.metrics import classes, images, quantities, retrieval, speech, tokens

    fields = metric, METRICS[metric].higher_is_better, output, sorted_classes
    if metric == "token_f1":
        file = assets and assets / _TAGS_FILE
        return tokens.TokenF1(
            *fields, tuple(json.loads(file.read_bytes())) if file and file.is_file() else ()
        )
    if metric == "wer":
        return speech.WordErrorRate(*fields, assets)
    kinds: dict[str, type[Scorer]] = {
        "accuracy": classes.Accuracy,
        "top5": classes.Top5,
        "f1": classes.F1,
        "auc": classes.Auc,
        "log_loss": classes.LogLoss,
        "rmse": quantities.Rmse,
        "spearman": quantities.Spearman,
        "mean_iou": images.MeanIou,
        "map": images.MeanAveragePrecision,
        "retrieval_overlap": retrieval.RetrievalOverlap,
    }
    return kinds[metric](*fields)
