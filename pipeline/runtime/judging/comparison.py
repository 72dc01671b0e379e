"""Streaming comparison of outputs with their reference. Memory does not grow with the samples."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from msgspec.structs import replace

from pipeline.core.batches import Arrays, Batch
from pipeline.runtime.judging.figures import MIN_COSINE_VALUES, Figures, OutputPart
from pipeline.runtime.judging.matched_share import MatchedShare
from pipeline.runtime.judging.matching import Matching, detectors, matchings
from pipeline.runtime.judging.signal import Signal, Worst, Yardstick

DECISIVE_MARGIN = 1.0
_BLOCK_VALUES = 1 << 18  # the float64 copies are made this many values at a time


class Comparison:
    """Every output of a model, over any number of batches.

    An output's parts are measured against its yardstick if it has one, and else against their own spread.
    `usual` are the figures on a larger set of samples. With `by_order`, detections are not matched.
    """

    def __init__(
        self,
        logits: Collection[str] = (),
        yardsticks: Mapping[str, Yardstick] | None = None,
        usual: Mapping[str, Figures] | None = None,
        *,
        by_order: bool = False,
    ) -> None:
        self._logits = logits
        self._by_order = by_order
        self._yardsticks = yardsticks or {}
        self._outputs: dict[str, _Output] = {}
        self._usual = usual or {}
        self._shares: dict[str, MatchedShare] = {}  # by the name of the boxes

    def add(self, actual: Arrays, reference: Batch) -> None:
        matched = {} if self._by_order else matchings(actual, reference)
        for name in {**reference.arrays, **actual}:
            if name not in self._outputs:
                self._outputs[name] = _Output(name in self._logits, self._yardsticks.get(name))
            self._outputs[name].add(
                actual.get(name), reference.arrays.get(name), reference, matched.get(name)
            )
        for boxes in (each.boxes for each in detectors(reference) if each.boxes in matched):
            known = self._usual.get(boxes, Figures()).score_range
            self._shares.setdefault(boxes, MatchedShare(known)).add(matched[boxes])

    def result(self) -> dict[str, Figures]:
        figures = {name: output.result() for name, output in self._outputs.items()}
        shares = {name: share for name, share in self._shares.items() if not figures[name].problem}
        return figures | {name: share.added_to(figures[name]) for name, share in shares.items()}

    @property
    def has_problem(self) -> bool:
        return any(output.problem for output in self._outputs.values())

    def yardsticks(self) -> dict[str, Yardstick]:
        """What these samples show of each output's parts."""
        return {name: output.judged()[1] for name, output in self._outputs.items() if output.values}


def real_samples(array: np.ndarray, batch: Batch) -> np.ndarray:
    """The array without the samples that only fill the batch."""
    return array[: batch.count] if _has_batch_axis(array, batch) else array


def by_sample(array: np.ndarray, batch: Batch) -> np.ndarray:
    """The real samples on a new first axis, from whichever has them. If none, a call is one sample."""
    # The last of several axes holds columns, even if there happen to be as many as samples.
    if batch.size not in (array.shape[:-1] or array.shape):
        return array[np.newaxis]
    axis = array.shape.index(batch.size)
    return np.expand_dims(np.moveaxis(array, axis, 0)[: batch.count], axis + 1)


def class_scores(logits: np.ndarray) -> np.ndarray:
    """A row for each decision. A lone logit is the score of "yes" against a "no" of zero."""
    if logits.ndim == 4 and _has_classes_first(*logits.shape[1:]):
        logits = np.moveaxis(logits, 1, -1)
    rows = logits.reshape(-1, logits.shape[-1] if logits.ndim > 1 else 1)
    return np.pad(rows, ((0, 0), (1, 0))) if rows.shape[1] == 1 else rows


def log_probabilities(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64) - rows.max(axis=-1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(axis=-1, keepdims=True))


def kl_divergences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each row of `log_probabilities`. A class that the reference rules out adds nothing."""
    weights = np.exp(expected)
    with np.errstate(invalid="ignore"):
        return np.maximum((weights * (expected - actual)).sum(axis=-1, where=weights != 0), 0)


def _has_classes_first(first: int, middle: int, last: int) -> bool:
    """Of a map of scores. Its height and width are the two neighbouring axes that are most alike."""
    return max(middle, last) * min(first, middle) <= max(first, middle) * min(middle, last)


class _Output:
    def __init__(self, is_logits: bool, yardstick: Yardstick | None) -> None:
        self.is_logits = is_logits
        self.yardstick = yardstick
        self.signal = Signal()
        self.worst = Worst(0.0)  # by the yardstick
        self.problem: str | None = None
        self.samples = self.values = 0
        self.cosine_sum = 0.0
        self.error_moments = np.zeros(2)  # the sums of each sample's squared error, and of its square
        self.totals = np.zeros(4)  # as `_sums` gives them
        self.unequal: int | None = None  # for integers and booleans
        self.classes = _Classes(is_logits)
        self.detections: int | None = None  # with them, each matched one is taken as a sample
        self.images = 0

    def add(
        self, actual: np.ndarray | None, expected: np.ndarray | None, batch: Batch, matching: Matching | None
    ) -> None:
        self.problem = self.problem or _problem(actual, expected)
        if self.problem or actual is None or expected is None or not expected.size:
            return
        if matching:
            self.images += batch.count
            self.detections = (self.detections or 0) + sum(len(side.scores) for side, _ in matching.sides)
            actual, expected = matching.of(actual, expected)
            if expected.size:
                self._add_signal(actual, expected)
                self._add_samples(actual, expected)
            return
        self._add_signal(by_sample(np.asarray(actual), batch), by_sample(expected, batch))
        if _has_batch_axis(expected, batch):
            self._add_samples(actual[: batch.count], expected[: batch.count])
        else:
            self._add_samples(np.asarray(actual)[np.newaxis], expected[np.newaxis])

    def _add_samples(self, actual: np.ndarray, expected: np.ndarray) -> None:
        sums = _sums(actual.reshape(len(actual), -1), expected.reshape(len(expected), -1))
        self.samples += len(expected)
        self.values += expected.size
        self.cosine_sum += float(_cosines(*sums[:3]).sum())
        self.totals += sums.sum(axis=1)
        values = expected.size // len(expected)
        errors = sums[3] / values if values < MIN_COSINE_VALUES else 1 - _cosines(*sums[:3])
        self.error_moments += errors.sum(), errors @ errors
        if expected.dtype.kind in "biu":
            self.unequal = (self.unequal or 0) + int(np.count_nonzero(actual != expected))
        elif self.is_logits or (expected.ndim == 2 and expected.shape[1] > 1 and not self.images):
            self.classes.add(actual, expected)

    def _add_signal(self, actual: np.ndarray, expected: np.ndarray) -> None:
        if self.yardstick:
            self.worst = max(self.worst, self.yardstick.worst(actual, expected), key=lambda w: w.error)
        else:
            self.signal.add(actual, expected)

    def judged(self) -> tuple[Worst, Yardstick]:
        if self.yardstick:
            return self.worst, self.yardstick
        # One changed label is all the variation of many a position, so labels are taken together.
        return self.signal.judge(by_parts=self.unequal is None)

    def result(self) -> Figures:
        if self.problem:
            return Figures(problem=self.problem)
        counts = Figures(
            samples=self.images or self.samples,
            values=self.values,
            logits=self.is_logits,
            detections=self.detections,
        )
        if not self.values:
            return counts
        energy, error_energy = self.totals[2:]
        first, second = self.error_moments
        worst, _ = self.judged()
        if self.values < MIN_COSINE_VALUES * self.samples:
            cosine = float(_cosines(*self.totals[:3, np.newaxis])[0])
        else:
            cosine = self.cosine_sum / self.samples
        with np.errstate(all="ignore"):
            figures = replace(
                counts,
                cosine=_if_finite(cosine),
                relative_error=_if_finite(np.sqrt(error_energy / energy) if error_energy else 0),
                signal_error=_if_finite(worst.error),
                error_spread=_if_finite(
                    np.sqrt(max(second * self.samples / first**2 - 1, 0)) if first else 0
                ),
                rms_error=_if_finite(np.sqrt(error_energy / self.values)),
                rms_reference=_if_finite(np.sqrt(energy / self.values)),
                worst_part=None if worst.axis is None else OutputPart(worst.axis, worst.position),
                unequal_values=self.unequal,
            )
        return self.classes.added_to(figures)


class _Classes:
    """Agreement on the top class, where each token or pixel of a sample is a decision of its own."""

    def __init__(self, is_logits: bool) -> None:
        self.is_logits = is_logits
        self.decisions = self.agreed = self.decisive = self.decisive_agreed = 0
        self.centred_cosine_sum = self.kl_sum = 0.0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        actual, expected = class_scores(actual), class_scores(expected)
        rows = max(1, _BLOCK_VALUES // expected.shape[1])
        for start in range(0, len(expected), rows):
            block = slice(start, start + rows)
            self._add_block(actual[block].astype(np.float64), expected[block].astype(np.float64))

    def _add_block(self, actual: np.ndarray, expected: np.ndarray) -> None:
        agreed = actual.argmax(axis=1) == expected.argmax(axis=1)
        second, best = np.partition(expected, -2, axis=1)[:, -2:].T
        with np.errstate(invalid="ignore"):
            decisive = best - second >= DECISIVE_MARGIN
        self.decisions += len(agreed)
        self.agreed += int(agreed.sum())
        self.decisive += int(decisive.sum())
        self.decisive_agreed += int((agreed & decisive).sum())
        self.centred_cosine_sum += float(_cosines(*_sums(_centred(actual), _centred(expected))[:3]).sum())
        if self.is_logits:
            with np.errstate(invalid="ignore"):
                self.kl_sum += float(kl_divergences(*map(log_probabilities, (actual, expected))).sum())

    def added_to(self, figures: Figures) -> Figures:
        if self.decisions:
            figures = replace(figures, top1_agreement=self.agreed / self.decisions)
        if not self.decisions or not figures.logits:
            return figures
        return replace(
            figures,
            centred_cosine=_if_finite(self.centred_cosine_sum / self.decisions),
            kl=_if_finite(self.kl_sum / self.decisions),
            decisive_samples=self.decisive,
            decisive_agreement=self.decisive_agreed / self.decisive if self.decisive else None,
        )


def _if_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _has_batch_axis(array: np.ndarray, batch: Batch) -> bool:
    return array.ndim > 0 and len(array) == batch.size


def _problem(actual: np.ndarray | None, expected: np.ndarray | None) -> str | None:
    """What makes the two impossible to compare, if anything."""
    if actual is None:
        return "is missing"
    if expected is None:
        return "has no reference to be compared with"
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, and the reference {list(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"is {actual.dtype}, and the reference {expected.dtype}"
    finite = np.isfinite(expected)
    if finite.all() and np.isfinite(actual).all():
        return None
    if np.isnan(expected).any():
        return "is NaN in the reference itself, so the model or its data is at fault"
    if (finite & ~np.isfinite(actual)).any():
        return "has NaN or infinity where the reference has none"
    if (~finite & (actual != expected)).any():
        return "lacks an infinity that the reference has"
    return None


def _sums(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each row: the dot product, and the squared norms of `actual`, `expected` and their difference."""
    sums = np.zeros((4, len(expected)))
    columns = max(1, _BLOCK_VALUES // len(expected))
    for start in range(0, expected.shape[1], columns):
        ours, theirs = (rows[:, start : start + columns].astype(np.float64) for rows in (actual, expected))
        # Both sides are known to have the same infinities.
        shared_infinity = np.isinf(theirs)
        ours[shared_infinity] = theirs[shared_infinity] = 0
        error = ours - theirs
        pairs = ((ours, theirs), (ours, ours), (theirs, theirs), (error, error))
        sums += [np.einsum("ij,ij->i", left, right) for left, right in pairs]
    return sums


def _cosines(product: np.ndarray, actual_energy: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """Two zero vectors agree, and a zero vector agrees with no other."""
    with np.errstate(all="ignore"):
        cosines = np.clip(product / (np.sqrt(actual_energy) * np.sqrt(energy)), -1, 1)
    return np.where((actual_energy == 0) | (energy == 0), actual_energy == energy, cosines)


def _centred(rows: np.ndarray) -> np.ndarray:
    finite = np.isfinite(rows)
    total = rows.sum(axis=1, where=finite, keepdims=True)
    return rows - total / np.maximum(finite.sum(axis=1, keepdims=True), 1)
