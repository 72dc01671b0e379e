"""From a trial on a few dozen samples to the drop in the task's score on thousands of others.

So few samples cannot show a drop of 1% directly. But a trained model sits near an optimum of its task, where
the drop grows with the square of the error. So the error is magnified until its drop can be counted, and that
drop is scaled back.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import optimize

from pipeline.conversion.precision.search.rehearsal import Question
from pipeline.conversion.quality.metrics.interval import standard_error
from pipeline.conversion.quality.metrics.rows import Row
from pipeline.conversion.quality.metrics.scorer import Answer, Scorer, UnscorableError, answer_of
from pipeline.core.batches import Arrays

Magnified = Callable[[float], Iterable[Arrays]]  # a trial's outputs, with their error times a factor

_COUNTABLE = 12  # samples that the limit should be worth, once it is magnified
_MOST_MAGNIFIED = 4
_CROWDING = 2  # among thousands of samples, neighbours lie closer and change places sooner
# Not the gate's real size: to outrun the luck of a small set, most of a sound model would have to be float.
_USUAL_GATE = 10_000
_STANDARD_ERRORS, _GROUPS = 1.5, 16
_AMPLE = 100


@dataclass(frozen=True)
class Forecast:
    scorer: Scorer
    max_drop: float

    def room(self, questions: Sequence[Question], magnified: Magnified) -> float:
        """The factor by which the error may grow before the drop reaches its limit."""
        try:
            trial = _Trial(self.scorer, questions, magnified)
        except UnscorableError:
            return math.inf  # these samples say nothing, which leaves the tolerance to go by
        if not self.scorer.takes_labels:  # against the reference itself, the drop is in step with the error
            return _times(self.max_drop, trial.drop(_CROWDING))
        if self.scorer.is_smooth(questions[0].arrays):
            worth = trial.samples * self.max_drop / self.scorer.scale(trial.reference_score)
            factor = min(max(math.sqrt(_times(_COUNTABLE, worth)), 1), _MOST_MAGNIFIED)
            # The opposite error is as likely, and which of the two helps on these samples is mostly luck.
            harm, opposite = trial.drop(factor), trial.drop(-factor)
            if math.isfinite(harm + opposite):  # a user's metric may refuse what no model would give
                return factor * self._within_limit(max(harm, (harm + opposite) / 2, 0), trial.luck(factor))
        return math.sqrt(_times(self.max_drop, trial.drop(1)))

    def _within_limit(self, drop: float, luck: float) -> float:
        """Luck grows with the root of the number of changed answers, and that number with the error."""

        def excess(factor: float) -> float:
            return drop * factor**2 + luck * math.sqrt(factor) - self.max_drop

        return optimize.brentq(excess, 0, _AMPLE) if excess(_AMPLE) > 0 else math.inf


class _Trial:
    """`questions` hold the reference's outputs."""

    def __init__(self, scorer: Scorer, questions: Sequence[Question], magnified: Magnified) -> None:
        self._scorer, self._questions, self._magnified = scorer, questions, magnified
        self._labels = self._labels_of_each()
        self.samples = sum(map(bool, self._labels))
        self._reference = self._rows([question.arrays for question in questions], self._labels)
        self.reference_score = scorer.score(self._reference)

    def drop(self, factor: float) -> float:
        try:
            score = self._scorer.score(self._rows(self._magnified(factor), self._labels), self._reference)
        except UnscorableError:
            return math.inf
        return self._scorer.worse_by(score, self.reference_score)

    def luck(self, factor: float) -> float:
        """How much more than the true drop the set that gates it may show."""
        one_each = [labels[:1] for labels in self._labels]
        rows, reference = (self._rows(self._magnified(each), one_each) for each in (factor, 0))
        ours, theirs = (self._scorer.on_subsets(each, reference) for each in (rows, reference))
        error = standard_error(lambda kept: ours(kept) - theirs(kept), self.samples, _GROUPS)
        return _STANDARD_ERRORS * error * math.sqrt(self.samples / _USUAL_GATE)

    def _labels_of_each(self) -> list[Sequence[Any]]:
        """A sample's own label. If no sample has one, several that the model finds likely."""
        given = [label for question in self._questions for label in question.labels]
        if not self._scorer.takes_labels:
            return [[None]] * len(given)
        if any(label is not None for label in given):
            return [[] if label is None else [label] for label in given]
        random = np.random.default_rng(0)
        answers = (answer for question in self._questions for answer in _answers(question, question.arrays))
        return [self._scorer.likely_labels(answer, random) for answer in answers]

    def _rows(self, outputs: Iterable[Arrays], labels: Sequence[Sequence[Any]]) -> list[Row]:
        calls = zip(self._questions, outputs, strict=True)
        answers = zip((answer for call in calls for answer in _answers(*call)), labels, strict=True)
        return [self._scorer.row(answer, label) for answer, own in answers for label in own]


def _answers(question: Question, outputs: Arrays) -> list[Answer]:
    inputs = replace(question, arrays=question.inputs)
    return [answer_of(inputs, outputs, index) for index in range(question.count)]


def _times(limit: float, drop: float) -> float:
    return limit / drop if drop > 0 else math.inf
