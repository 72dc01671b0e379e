"""Accuracy, top-5, F1, AUC and log loss, of the classes of samples or of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy import special, stats
from sklearn import metrics

from pipeline.conversion.quality.metrics.interval import OnSubset, effective_samples
from pipeline.conversion.quality.metrics.rows import Row, Rows, column, owners
from pipeline.conversion.quality.metrics.scorer import CHECK_THE_METRIC, Answer, Scorer, just_above
from pipeline.core.errors import ModelError
from pipeline.core.labels import UNSCORED

_TOP = 5
_MOST_SCORES = 1 << 16  # kept of one sample
_SUM_SLACK = 0.05  # of probabilities that a narrow type has rounded
_DRAWS = 8


@dataclass(frozen=True)
class Decisions:
    """`labels` is a class for each, or a row of 0s and 1s where several classes may apply."""

    labels: np.ndarray
    best: np.ndarray  # the likeliest classes first, or a row of 0s and 1s
    probabilities: np.ndarray | None  # None where only the order of the classes was kept

    @property
    def predicted(self) -> np.ndarray:
        return self.best if self.labels.ndim == 2 else self.best[:, 0]

    def only(self, kept: np.ndarray) -> "Decisions":
        probabilities = None if self.probabilities is None else self.probabilities[kept]
        return Decisions(self.labels[kept], self.best[kept], probabilities)


class Classifying(Scorer):
    needs_probabilities: ClassVar[bool] = False
    weighs_classes_equally: ClassVar[bool] = False

    def of(self, decisions: Decisions) -> float:
        raise NotImplementedError

    def row(self, answer: Answer, label: Any) -> Row:
        has_every_class = np.asarray(label).dtype == bool
        output, label = self.scored_output(answer), self._classes(label)
        is_class = output.dtype.kind != "f"
        if label.ndim == output.ndim == 1 and output.size > 1 and not is_class:
            return self._of_several(output, label, has_every_class)
        scores, label = self._by_decision(output[..., None] if is_class else output, label)
        if is_class and (self.needs_probabilities or isinstance(self, Top5)):
            raise ModelError(f"{self.name} needs scores, and the output holds classes", CHECK_THE_METRIC)
        if is_class:
            return {"label": label, "best": scores.astype(np.int32)}
        self.require_known_order(classes := max(scores.shape[1], 2))
        if label.max(initial=0) >= classes:
            raise ModelError(
                f"A label is {label.max()}, and the model has the classes 0 to {classes - 1}",
                "Number the classes from 0, in the order of the model's outputs.",
            )
        if scores.shape[1] > 1 and not self.needs_probabilities:
            return {"label": label, "best": _likeliest(scores)}
        if scores.size > _MOST_SCORES:
            raise ModelError(
                f"{self.name} needs all {scores.size:,} scores of each sample, and keeps {_MOST_SCORES:,}",
                "Use accuracy, top5 or f1.",
            )
        return {"label": label, "scores": scores}

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        decisions, owner = _decisions(rows, reference), owners(rows, "label")
        return lambda kept: self.of(decisions.only(kept[owner])) if kept[owner].any() else math.nan

    def guess(self, rows: Rows) -> float | None:
        """Its own answers, given to other samples."""
        decisions, random = _decisions(rows, rows), np.random.default_rng(0)
        if (decisions.labels == decisions.labels[0]).all():
            return None
        shuffled = (replace(decisions, labels=random.permutation(decisions.labels)) for _ in range(_DRAWS))
        return just_above(float(np.mean([self.of(each) for each in shuffled])))

    def worth(self, rows: Rows) -> float:
        if not self.weighs_classes_equally:
            return len(rows)
        labels = column(rows, "label")
        return effective_samples(labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels))

    def likely_labels(self, answer: Answer, random: np.random.Generator) -> Sequence[Any]:
        output = self.scored_output(answer)
        if output.dtype.kind != "f" or output.squeeze().ndim > 1:
            return ()
        scores = output.reshape(1, -1)
        chances = _one_of_several(scores, scores)[0]
        return random.choice(len(chances), _DRAWS, p=chances).tolist()

    def _of_several(self, output: np.ndarray, label: np.ndarray, has_every_class: bool) -> Row:
        """Any other label stops at the last class that the data knows of."""
        fits = label.size == output.size if has_every_class else label.size <= output.size
        if not fits or not np.isin(label, (0, 1)).all():
            raise self.misfit(output, label)
        self.require_known_order(output.size)
        label = np.pad(label, (0, output.size - label.size))
        return {"label": label[None].astype(np.int8), "scores": output[None].copy()}

    def _classes(self, label: Any) -> np.ndarray:
        label = np.asarray(label)
        is_whole = label.dtype.kind in "iub" or (label.dtype.kind == "f" and (label % 1 == 0).all())
        if not is_whole or ((label < 0) & (label != UNSCORED)).any():
            raise ModelError(
                f"{self.name} needs classes numbered from 0, and a label is {label.ravel()[:8]}",
                "Number them so. For a quantity, set `quality.metric` to rmse or spearman.",
            )
        return label.astype(np.int32)

    def _by_decision(self, output: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row of scores for each label that counts. Either may be padded beyond the other."""
        if label.size == 1 and output.squeeze().ndim <= 1:
            output, label = output.reshape(1, -1), label.ravel()
        elif (output.ndim, label.ndim) != (2, 1) or (label[len(output) :] != UNSCORED).any():
            raise self.misfit(output, label)
        counted = np.flatnonzero(label != UNSCORED)
        return output[counted], label[counted]


class Accuracy(Classifying):
    def of(self, decisions: Decisions) -> float:
        return metrics.accuracy_score(decisions.labels, decisions.predicted)


class Top5(Classifying):
    def of(self, decisions: Decisions) -> float:
        if decisions.labels.ndim == 2:
            raise ModelError("top5 needs one class for each sample, and some have several", "Use f1 or auc.")
        if decisions.best.shape[1] <= _TOP:
            raise ModelError("Of five classes or fewer, top5 is always 1", "Use accuracy.")
        return float((decisions.best[:, :_TOP] == decisions.labels[:, None]).any(axis=1).mean())


class F1(Classifying):
    groups = 40
    weighs_classes_equally = True
    undefined_when = "no label and no prediction is of class 1"

    def of(self, decisions: Decisions) -> float:
        labels, predicted, width = decisions.labels, decisions.predicted, decisions.best.shape[1]
        # A model that gives only its class does not show how many it has.
        is_binary = labels.ndim == 1 and (width == 2 or (width == 1 and labels.max() <= 1))
        if is_binary:
            labels, predicted = labels == 1, predicted == 1
        average = "binary" if is_binary else "macro"
        return metrics.f1_score(labels, predicted, average=average, zero_division=np.nan)


class Auc(Classifying):
    groups = 20
    needs_probabilities = weighs_classes_equally = True
    undefined_when = "all the labels are the same"

    def guess(self, rows: Rows) -> float | None:
        return None  # chance is 0.5 on any labels

    def of(self, decisions: Decisions) -> float:
        labels, chances = decisions.labels, decisions.probabilities
        assert chances is not None
        truth = labels if labels.ndim == 2 else labels[:, None] == np.arange(chances.shape[1])
        told_apart = np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0))
        if labels.ndim == 1 and chances.shape[1] == 2:
            told_apart = told_apart[1:]  # near 1, the probabilities of class 0 would tie
        if not told_apart.size:
            return math.nan
        # The rank sum gives `roc_auc_score`'s figure for all classes at once, in a fraction of its time.
        truth, ranks = truth.T[told_apart], stats.rankdata(chances.T[told_apart], axis=1)
        yes = truth.sum(axis=1)
        return float(np.mean(((ranks * truth).sum(axis=1) - yes * (yes + 1) / 2) / yes / (len(labels) - yes)))


class LogLoss(Classifying):
    groups = 40
    needs_probabilities = has_units = True

    def guess(self, rows: Rows) -> float | None:
        """Of answering with how common each class is."""
        labels = _decisions(rows, rows).labels
        counts = np.bincount(labels) if labels.ndim == 1 else [labels.sum(axis=0), (1 - labels).sum(axis=0)]
        return float(np.mean(stats.entropy(counts))) or None

    def of(self, decisions: Decisions) -> float:
        labels, chances = decisions.labels, decisions.probabilities
        assert chances is not None
        if labels.ndim == 1:
            labels, chances = np.ones_like(labels), np.take_along_axis(chances, labels[:, None], 1)
        return metrics.log_loss(labels.ravel(), chances.ravel(), labels=[0, 1])


def _decisions(rows: Rows, reference: Rows) -> Decisions:
    labels = column(rows, "label")
    if "best" in rows[0]:
        return Decisions(labels, column(rows, "best"), None)
    scores, usual = column(rows, "scores"), column(reference, "scores")
    if labels.ndim == 2 and (labels.sum(axis=1) != 1).any():
        chances = _each_by_itself(scores, usual)
        return Decisions(labels, (chances > 0.5).astype(np.int8), chances)
    chances = _one_of_several(scores, usual)
    return Decisions(labels.argmax(axis=1) if labels.ndim == 2 else labels, _likeliest(chances), chances)


def _likeliest(scores: np.ndarray) -> np.ndarray:
    """One more than top5 reads, which shows that there are more. Of equals the first wins, as in argmax."""
    return np.argsort(-scores, axis=1, kind="stable")[:, : _TOP + 1].astype(np.int32)


def _are_shares(scores: np.ndarray) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _each_by_itself(scores: np.ndarray, usual: np.ndarray) -> np.ndarray:
    scores = scores.astype(np.float64)
    return scores.clip(0, 1) if _are_shares(usual) else special.expit(scores)


def _one_of_several(scores: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Probabilities, from such or from logits. A lone score is that of class 1."""
    if scores.shape[1] == 1:
        yes = _each_by_itself(scores, usual)
        return np.hstack([1 - yes, yes])
    scores = scores.astype(np.float64)
    if _are_shares(usual) and np.allclose(usual.sum(axis=1), 1, atol=_SUM_SLACK):
        scores = scores.clip(np.finfo(np.float64).tiny)
        return scores / scores.sum(axis=1, keepdims=True)
    return special.softmax(scores.clip(np.finfo(np.float32).min), axis=1)
