"""RMSE and Spearman's correlation, of one number for each sample or of several."""

import math
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics

from pipeline.conversion.quality.metrics.interval import OnSubset
from pipeline.conversion.quality.metrics.rows import Row, Rows, column
from pipeline.conversion.quality.metrics.scorer import CHECK_THE_METRIC, Answer, Scorer
from pipeline.core.errors import ModelError


class _Regressing(Scorer):
    takes_logits = False

    def pair(self, answer: Answer, label: Any) -> tuple[np.ndarray, np.ndarray]:
        output, label = self.scored_output(answer), np.asarray(label)
        if label.dtype.kind not in "fiub" or not np.isfinite(label).all():
            raise ModelError(
                f"{self.name} needs numbers, and a label is {label.ravel()[:8]}", CHECK_THE_METRIC
            )
        if output.squeeze().shape != label.squeeze().shape:  # numpy would broadcast them into nonsense
            raise self.misfit(output, label)
        return output.astype(np.float64).ravel(), label.astype(np.float64).ravel()


class Rmse(_Regressing):
    has_units = True

    def row(self, answer: Answer, label: Any) -> Row:
        output, label = self.pair(answer, label)
        error = np.linalg.norm(output - label)
        return {
            "error": np.array([error]),
            "values": np.array([label.size]),
            "mean": label.mean(keepdims=True),
        }

    def guess(self, rows: Rows) -> float | None:
        """Of answering with the labels' mean. Of several numbers for a sample, too little is kept to tell."""
        means = column(rows, "mean")
        return float(means.std()) if np.ptp(means) and column(rows, "values").max() == 1 else None

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        values = column(rows, "values")
        errors = column(rows, "error") / np.sqrt(values)
        return lambda kept: metrics.root_mean_squared_error(
            np.zeros(kept.sum()), errors[kept], sample_weight=values[kept]
        )


class Spearman(_Regressing):
    groups = 40
    undefined_when = "all the labels are the same"

    def row(self, answer: Answer, label: Any) -> Row:
        output, label = self.pair(answer, label)
        return {"output": output[None], "label": label[None]}

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        if len({row["label"].shape for row in rows}) > 1:
            raise ModelError("spearman needs equally many numbers for each sample", "Use rmse.")
        outputs, labels = column(rows, "output"), column(rows, "label")

        def mean_of_columns(kept: np.ndarray) -> float:
            pairs = zip(outputs[kept].T, labels[kept].T, strict=True)
            # A constant answer ranks nothing, which is a bad score rather than none.
            each = [
                stats.spearmanr(*pair).statistic if np.ptp(pair[0]) else 0
                for pair in pairs
                if np.ptp(pair[1])
            ]
            return float(np.mean(each)) if each else math.nan

        return mean_of_columns
