"""Token F1: of the entities that a tagger finds, or of the answer that a reader points at."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.conversion.quality.metrics.classes import F1
from pipeline.conversion.quality.metrics.interval import OnSubset
from pipeline.conversion.quality.metrics.rows import Row, Rows, column
from pipeline.conversion.quality.metrics.scorer import Answer, ratio
from pipeline.core.errors import import_extra

_START, _END = "start_logits", "end_logits"
_LONGEST_ANSWER = 30  # in tokens, as in BERT's own evaluation


@dataclass(frozen=True)
class TokenF1(F1):
    """Tags that mark no entities are classes like any other."""

    tags: tuple[str, ...] = ()

    undefined_when = "no label and no prediction has an entity"

    def row(self, answer: Answer, label: Any) -> Row:
        if _START in answer.outputs and _END in answer.outputs:
            return self._of_an_answer(answer, np.asarray(label))
        row = super().row(answer, label)
        if "best" not in row or not any(tag.startswith("B-") for tag in self.tags):
            return row
        labelling = import_extra("seqeval.metrics.sequence_labeling", "metrics", self.name)
        true, found = (
            set(labelling.get_entities([self.tags[each] for each in tags]))
            for tags in (row["label"], row["best"][:, 0])
        )
        return {"shared": np.array([len(true & found)]), "entities": np.array([len(true) + len(found)])}

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        if "entities" in rows[0]:
            return ratio(2 * column(rows, "shared"), column(rows, "entities"))
        if "abstains" not in rows[0]:
            return super().on_subsets(rows, reference)
        scores, is_unanswerable = column(rows, "f1"), column(rows, "is_unanswerable")
        if is_unanswerable.any():  # as in SQuAD 2. In SQuAD 1, a model has to answer.
            scores = np.where(column(rows, "abstains"), is_unanswerable, scores)
        return ratio(scores, np.ones(len(rows)))

    def guess(self, rows: Rows) -> float | None:
        return super().guess(rows) if "label" in rows[0] else None

    def worth(self, rows: Rows) -> float:
        if "entities" in rows[0]:
            return max(column(rows, "entities").sum() / 2, 1)
        return len(rows) if "abstains" in rows[0] else super().worth(rows)

    def likely_labels(self, answer: Answer, random: np.random.Generator) -> Sequence[Any]:
        return ()

    def _of_an_answer(self, answer: Answer, label: np.ndarray) -> Row:
        starts, ends = (self.numbers(answer.outputs, name) for name in (_START, _END))
        if label.size % 2 or label.dtype.kind not in "iuf":
            raise self.misfit(starts, label)
        ids = answer.inputs.get("input_ids", np.arange(len(starts)))
        passage = _passage(ids, answer.inputs.get("attention_mask", np.ones(len(ids))))
        lengths = passage - passage[:, None]
        is_span = (lengths >= 0) & (lengths < _LONGEST_ANSWER)
        scores = np.where(is_span, starts[passage, None] + ends[passage], -np.inf)
        first, last = passage[list(np.unravel_index(scores.argmax(), scores.shape))]
        found = Counter(ids[first : last + 1].tolist())
        spans = [(start, end) for start, end in label.astype(int).reshape(-1, 2) if end > 0]
        answers = [Counter(ids[start : end + 1].tolist()) for start, end in spans]
        f1 = max((2 * (found & true).total() / (found.total() + true.total()) for true in answers), default=0)
        return {
            "f1": np.array([f1], float),
            "abstains": np.array([starts[0] + ends[0] > scores.max()]),
            "is_unanswerable": np.array([not spans]),
        }


def _passage(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Where an answer may lie. The token that ends the passage also ends the question before it."""
    real = np.flatnonzero(mask)
    ends = real[ids[real] == ids[real[-1]]]
    between = real[(real > ends[0]) & ~np.isin(real, ends)]
    return between if between.size else real
