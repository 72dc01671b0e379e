"""Finding a detector's outputs, and pairing its detections with the reference's whatever their order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.batches import Arrays, Batch

_MATCH_IOU = 0.75
_RIVAL_IOU = 0.4  # a little under the overlap at which detectors suppress a box
_NEAR_SCORE = 0.1  # as a share of the score
_TIED_CLASS = 0.5  # no two classes share a higher probability
_MARGIN = 0.005  # of the largest coordinate, around each box: a thin or empty one can then be matched too
_MOST_ROWS = 2048  # more are a detector's raw candidates, which keep their order
# These have a row for each query of a transformer, which may be as many as its detections.
_NOT_BY_DETECTION = re.compile(r"logits$|^pred_|hidden_state")


class Detections(NamedTuple):
    """Of one image, without the unused rows."""

    rows: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


class Side(NamedTuple):
    """What became of the reference's detections in an image, or of the variant's."""

    scores: np.ndarray
    is_lost: np.ndarray
    is_near_tie: np.ndarray  # lost, beside a detection that rounding may have preferred to it


@dataclass(frozen=True)
class Matching:
    """One batch. The first three arrays have an entry for each pair."""

    images: np.ndarray
    rows: np.ndarray
    reference_rows: np.ndarray
    sides: list[tuple[Side, Side]]  # for each image: the reference, and the variant
    capacity: int

    def of(self, actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return actual[self.images, self.rows], expected[self.images, self.reference_rows]


@dataclass(frozen=True)
class Detector:
    """The names of the outputs that have a row for each detection."""

    boxes: str
    scores: str
    labels: str
    further: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.boxes, self.scores, self.labels, *self.further

    def fits(self, actual: Arrays, expected: Arrays) -> bool:
        return all(name in actual and actual[name].shape == expected[name].shape for name in self.names)

    def match(self, actual: Arrays, reference: Batch) -> Matching:
        pairs, sides = [], []
        for image in range(reference.count):
            theirs, ours = (self._detections(arrays, image) for arrays in (reference.arrays, actual))
            overlap = _overlap(theirs.boxes, ours.boxes)
            left, right = _pairs(theirs, ours, overlap)
            pairs.append([np.full(len(left), image), ours.rows[right], theirs.rows[left]])
            sides.append((_side(theirs, ours, overlap, left), _side(ours, theirs, overlap.T, right)))
        images, rows, reference_rows = np.hstack(pairs)
        return Matching(images, rows, reference_rows, sides, reference.arrays[self.scores].shape[1])

    def _detections(self, arrays: Arrays, image: int) -> Detections:
        boxes, scores, labels = (arrays[name][image] for name in self.names[:3])
        is_finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
        rows = np.flatnonzero((labels >= 0) & (scores != 0) & is_finite)
        return Detections(rows, boxes[rows].astype(np.float64), scores[rows].astype(np.float64), labels[rows])


def detectors(reference: Batch) -> Iterator[Detector]:
    """Each `boxes`, `scores` and `labels` that share a dotted prefix, and have a detector's shapes."""
    arrays = reference.arrays
    for name, boxes in arrays.items():
        if name.rpartition(".")[2] != "boxes" or boxes.ndim != 3 or boxes.shape[::2] != (reference.size, 4):
            continue
        prefix, rows = name.removesuffix("boxes"), boxes.shape[:2]
        own = name, f"{prefix}scores", f"{prefix}labels"
        if rows[1] <= _MOST_ROWS and all(each in arrays and arrays[each].shape == rows for each in own[1:]):
            beside = {f"{prefix}{last}": last for last in (each.rpartition(".")[2] for each in arrays)}
            further = (
                each
                for each, array in arrays.items()
                if each in beside and each not in own and array.shape[:2] == rows
                if not _NOT_BY_DETECTION.search(beside[each])
            )
            yield Detector(*own, tuple(further))


def matchings(actual: Arrays, reference: Batch) -> dict[str, Matching]:
    """For each output that has a row for each detection."""
    found: dict[str, Matching] = {}
    for detector in detectors(reference):
        if detector.fits(actual, reference.arrays):
            found |= dict.fromkeys(detector.names, detector.match(actual, reference))
    return found


def _overlap(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Intersection over union, with a row for each of `theirs`."""
    margin = _MARGIN * (np.abs(theirs).max(initial=0) or 1)
    (low, high), (our_low, our_high) = (
        (np.minimum(boxes[:, :2], boxes[:, 2:]) - margin, np.maximum(boxes[:, :2], boxes[:, 2:]) + margin)
        for boxes in (theirs, ours)
    )
    width, height = (
        np.minimum.outer(high[:, axis], our_high[:, axis]) - np.maximum.outer(low[:, axis], our_low[:, axis])
        for axis in (0, 1)
    )
    shared = width.clip(0) * height.clip(0)
    return shared / (np.add.outer((high - low).prod(axis=1), (our_high - our_low).prod(axis=1)) - shared)


def _pairs(theirs: Detections, ours: Detections, overlap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One to one, the closest first. Scores tell apart the detections that have the same box."""
    left, right = np.nonzero((overlap >= _MATCH_IOU) & np.equal.outer(theirs.labels, ours.labels))
    distance = np.abs(theirs.scores[left] - ours.scores[right]) - overlap[left, right]
    order = np.argsort(distance, kind="stable")
    partners: dict[int, int] = {}
    taken = set()
    for their_row, our_row in zip(left[order].tolist(), right[order].tolist(), strict=True):
        if their_row not in partners and our_row not in taken:
            partners[their_row] = our_row
            taken.add(our_row)
    paired = sorted(partners)
    return np.array(paired, np.intp), np.array([partners[row] for row in paired], np.intp)


def _side(own: Detections, other: Detections, overlap: np.ndarray, paired: np.ndarray) -> Side:
    is_lost = np.ones(len(own.rows), bool)
    is_lost[paired] = False
    scores = own.scores[:, np.newaxis]
    is_rival = np.where(
        np.equal.outer(own.labels, other.labels),
        overlap >= _RIVAL_IOU,
        (overlap >= _MATCH_IOU) & (scores <= _TIED_CLASS),
    )
    could_win = other.scores >= scores - _NEAR_SCORE * np.abs(scores)
    return Side(own.scores, is_lost, is_lost & (is_rival & could_win).any(axis=1))
