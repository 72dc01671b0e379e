"""The share of each sample's nearest neighbours that it keeps. The samples are both queries and corpus."""

import math
from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from pipeline.conversion.quality.metrics.interval import OnSubset
from pipeline.conversion.quality.metrics.rows import Row, Rows, column
from pipeline.conversion.quality.metrics.scorer import Answer, Scorer, ratio
from pipeline.core.errors import ModelError

_NEIGHBOURS = 10
_TIE = 1e-6  # in cosine


class RetrievalOverlap(Scorer):
    usual_outputs = ("sentence_embedding", "text_embeds", "image_embeds", "embeddings", "pooler_output")
    takes_labels = takes_logits = False
    undefined_when = "one sample has no neighbours"

    def row(self, answer: Answer, label: Any) -> Row:
        if (output := self.scored_output(answer)).squeeze().ndim != 1:
            raise ModelError(
                f"{self.name} needs one vector for each sample, and the output is {list(output.shape)}",
                "Set `quality.output` to the pooled embedding.",
            )
        return {"vector": output.astype(np.float32).reshape(1, -1)}

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        if not (count := min(_NEIGHBOURS, len(rows) // 2)):
            return lambda kept: math.nan
        if rows is reference:
            return lambda kept: 1.0
        ours, theirs = (normalize(column(each, "vector")) for each in (rows, reference))

        def closeness(vectors: np.ndarray) -> np.ndarray:
            """In the reference's space, of the neighbours that these vectors give."""
            found = NearestNeighbors(n_neighbors=count).fit(vectors).kneighbors(return_distance=False)
            return np.stack([(theirs * theirs[each]).sum(axis=1) for each in found.T], axis=1)

        # By closeness and not by identity, since any of several copies of a text is as good as another.
        is_kept = closeness(ours) >= closeness(theirs).min(axis=1, keepdims=True) - _TIE
        return ratio(is_kept.mean(axis=1), np.ones(len(rows)))
