"""What every metric does: keep a little of each sample, score the whole set, and compare two such sets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeline.conversion.quality.metrics.interval import OnSubset, half_width
from pipeline.conversion.quality.metrics.rows import Row, Rows
from pipeline.core.batches import Arrays, Batch
from pipeline.core.errors import ModelError
from pipeline.core.task_metrics import Drop

CHECK_THE_METRIC = "Check `quality.metric`, `quality.output` and `data.labels`."


class UnscorableError(ModelError):
    """The values of the outputs, or the choice of samples, leave the metric undefined."""


@dataclass(frozen=True)
class Answer:
    """One sample of a call, without the batch axis."""

    inputs: Arrays
    outputs: Arrays


@dataclass(frozen=True)
class Scorer:
    name: str
    higher_is_better: bool = True
    output: str | None = None
    sorted_classes: int | None = None  # how many, if the labels are names that were numbered by sorting

    usual_outputs: ClassVar[tuple[str, ...]] = ("logits",)  # taken unasked from among several
    groups: ClassVar[int] = 100  # of the jackknife: fewer where a score is slow
    takes_labels: ClassVar[bool] = True
    takes_logits: ClassVar[bool] = True  # in which minus infinity only rules out a class
    has_units: ClassVar[bool] = False
    undefined_when: ClassVar[str] = "there is nothing to score"

    def reduce(self, inputs: Batch, outputs: Arrays, labels: Sequence[Any] | None) -> list[Row]:
        """A row for each real sample of one call."""
        each = zip(range(inputs.count), [None] * inputs.count if labels is None else labels, strict=True)
        return [self.row(answer_of(inputs, outputs, index), label) for index, label in each]

    def reduce_texts(self, texts: Sequence[str], labels: Sequence[Any]) -> list[Row]:
        """The same for what a model generated."""
        raise ModelError(
            f"{self.name} cannot score generated text",
            "Set `quality.metric` to wer, or to your own function.",
        )

    def score(self, rows: Rows, reference: Rows | None = None) -> float:
        return self._of_all(self._prepared(rows, reference or rows), len(rows))

    def guess(self, rows: Rows) -> float | None:
        """The best that a model which knows nothing would score, if that depends on the labels."""
        return None

    def worse_by(self, score: float, reference_score: float) -> float:
        return reference_score - score if self.higher_is_better else score - reference_score

    def scale(self, score: float) -> float:
        return (abs(score) or 1.0) if self.has_units else 1.0

    def compare(self, rows: Rows, reference: Rows) -> Drop:
        """Both are of the same samples in the same order, so the luck of the draw mostly cancels."""
        if len(rows) != len(reference):
            raise ModelError("The two scores are of different samples", "Run again with --force.")
        ours, theirs = self._prepared(rows, reference), self._prepared(reference, reference)
        score, reference_score = (self._of_all(each, len(rows)) for each in (ours, theirs))
        drop, scale = self.worse_by(score, reference_score), self.scale(reference_score)
        one_sample = scale / min(self.worth(reference), len(rows))
        reach = half_width(lambda kept: ours(kept) - theirs(kept), len(rows), self.groups, one_sample)
        return Drop(score, reference_score, drop, drop - reach, drop + reach, len(rows), scale)

    def row(self, answer: Answer, label: Any) -> Row:
        raise NotImplementedError

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        """`reference` settles what the outputs mean, such as whether they are probabilities."""
        raise NotImplementedError

    def worth(self, rows: Rows) -> float:
        """In samples: less than their number where a few of them decide the score."""
        return len(rows)

    def is_smooth(self, outputs: Arrays) -> bool:
        """Whether it reads scores, whose error can be magnified, and not choices that are already made."""
        return all(array.dtype.kind == "f" for name, array in outputs.items() if self.output in (None, name))

    def likely_labels(self, answer: Answer, random: np.random.Generator) -> Sequence[Any]:
        """Drawn from the model's own probabilities, if it gives any, for a sample that has no label."""
        return ()

    def scored_output(self, answer: Answer) -> np.ndarray:
        outputs = answer.outputs
        wanted = (
            [self.output] if self.output else [*self.usual_outputs, *(outputs if len(outputs) == 1 else ())]
        )
        if (name := next((each for each in wanted if each in outputs), None)) is None:
            cause = f"`quality.output` is {self.output}" if self.output else f"{self.name} scores one output"
            raise ModelError(
                f"{cause}, and the model returns {', '.join(outputs)}",
                "Set `quality.output` to one of these.",
            )
        return self.numbers(outputs, name)

    def numbers(self, outputs: Mapping[str, np.ndarray], name: str) -> np.ndarray:
        if (array := outputs[name]).dtype.kind in "iub":
            return array
        array = array if array.itemsize >= 4 else array.astype(np.float32)
        if not (array < np.inf if self.takes_logits else np.isfinite(array)).all():
            raise UnscorableError(
                f"The output {name} has NaN or infinity for a sample, so it has no {self.name}",
                "Check the checkpoint and the data. If only a narrow precision does this, use a wider one.",
            )
        return array

    def require_known_order(self, classes: int) -> None:
        if self.sorted_classes not in (None, classes):
            raise ModelError(
                f"The labels name {self.sorted_classes} classes and the model has {classes}, "
                "so nothing says which output is which",
                "List them all in `data: {labels: {classes: [...]}}`, in the order of the outputs.",
            )

    def misfit(self, output: np.ndarray, label: Any) -> ModelError:
        return ModelError(
            f"{self.name} cannot score an output of shape {list(output.shape)} for each sample "
            f"against a label of shape {list(np.shape(label))}",
            CHECK_THE_METRIC,
        )

    def _prepared(self, rows: Rows, reference: Rows) -> OnSubset:
        if not rows:
            raise UnscorableError(f"There is no sample to take {self.name} on", "Check `data.labels`.")
        return self.on_subsets(rows, reference)

    def _of_all(self, on_subset: OnSubset, samples: int) -> float:
        if not math.isfinite(score := float(on_subset(np.ones(samples, bool)))):
            raise UnscorableError(
                f"{self.name} is undefined on these {samples:,} samples: {self.undefined_when}",
                "Give more labelled samples, or choose another `quality.metric`.",
            )
        return score


def answer_of(inputs: Batch, outputs: Arrays, index: int) -> Answer:
    def own(array: np.ndarray) -> np.ndarray:
        axes = array.shape[:-1] or array.shape  # the last of several holds columns
        if inputs.size not in axes:
            return array
        return np.asarray(np.moveaxis(array, axes.index(inputs.size), 0)[index])

    return Answer(*({name: own(array) for name, array in each.items()} for each in (inputs.arrays, outputs)))


def just_above(chance: float) -> float:
    """Of a share. Untrained weights respond to the input too, and so stray beyond the luck of a draw."""
    return min(chance + (1 - chance) / 10, 4 * chance)


def ratio(parts: np.ndarray, wholes: np.ndarray) -> OnSubset:
    """For a metric that is one sum over the samples divided by another."""
    return lambda kept: float(parts[kept].sum() / whole) if (whole := wholes[kept].sum()) else math.nan
