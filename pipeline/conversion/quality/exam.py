"""What one graph of a model is scored on."""

from dataclasses import dataclass

from pipeline.conversion.data.labels.stage import Labelled
from pipeline.conversion.quality.predict_stage import Questions
from pipeline.core.task_metrics import Marks
from pipeline.scheduler.results import Eventual
from pipeline.scheduler.stage import plain
from pipeline.store.artifact import digest_of


@dataclass(frozen=True)
class Exam:
    labelled: Eventual[Labelled]  # scored/ and calibration/
    questions: Questions
    original: Eventual[Marks | None]  # PyTorch's predictions, and its score if that takes labels

    @property
    def basis(self) -> str:
        """Equal where two scores were taken in the same way, on the same samples and labels."""
        return digest_of(plain([self.questions.samples, self.questions.scoring]))
