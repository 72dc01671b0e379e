"""The stage that sets a variant's predictions against PyTorch's."""

from dataclasses import dataclass

from pipeline.conversion.quality.metrics.rows import load_rows
from pipeline.conversion.quality.metrics.scoring import Scoring
from pipeline.core.installed import installed_version
from pipeline.core.task_metrics import Drop
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Score(Stage[Drop]):
    """Apart from `predict`, so that no GPU is held while the confidence interval is drawn."""

    name = "score"

    scoring: Scoring
    predictions: Artifact
    original: Artifact

    def library_versions(self) -> dict[str, str | None]:
        return {name: installed_version(name) for name in self.scoring.libraries}

    def run(self, workspace: Workspace) -> Drop:
        own, original = (load_rows(workspace.open(files)) for files in (self.predictions, self.original))
        with self.scoring.load(workspace) as scorer:
            return scorer.compare(own, original)
