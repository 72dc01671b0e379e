"""The word error rate of a model that generates its transcript, or that scores each frame for CTC."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.conversion.checkpoint.tokenizer_files import open_tokenizer
from pipeline.conversion.quality.metrics.interval import OnSubset
from pipeline.conversion.quality.metrics.rows import Row, Rows, column
from pipeline.conversion.quality.metrics.scorer import CHECK_THE_METRIC, Answer, Scorer, ratio
from pipeline.core.errors import ModelError, import_extra


@dataclass(frozen=True)
class WordErrorRate(Scorer):
    vocabulary: Path | None = None

    undefined_when = "every transcript is empty"

    def row(self, answer: Answer, label: Any) -> Row:
        if (output := self.scored_output(answer)).ndim != 2:
            raise self.misfit(output, label)
        return self._errors(self._tokenizer.decode(output.argmax(axis=1).tolist()), label)

    def reduce_texts(self, texts: Sequence[str], labels: Sequence[Any]) -> list[Row]:
        return [self._errors(text, label) for text, label in zip(texts, labels, strict=True)]

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        return ratio(column(rows, "errors"), column(rows, "words"))

    @cached_property
    def _tokenizer(self) -> Any:
        has_files = self.vocabulary and (self.vocabulary / "vocab.json").is_file()
        tokenizer = open_tokenizer(self.vocabulary, trusted=False) if self.vocabulary and has_files else None
        if "CTC" not in type(tokenizer).__name__:
            raise ModelError(
                "wer needs a CTC tokenizer to read the model's frames as text, and the source has none",
                "Save one in the model's folder, or decode in a `quality.metric` function of your own.",
            )
        return tokenizer

    def _errors(self, text: str, label: Any) -> Row:
        if np.asarray(label).dtype.kind != "U":
            raise ModelError(f"wer needs transcripts, and a label is {np.ravel(label)[:8]}", CHECK_THE_METRIC)
        jiwer = import_extra("jiwer", "metrics", self.name)
        plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
        truth, heard = (" ".join(plain(each).split()) for each in (np.asarray(label).item(), text))
        edits = jiwer.process_words(truth, heard)
        errors = edits.substitutions + edits.deletions + edits.insertions
        return {"errors": np.array([errors]), "words": np.array([len(truth.split())])}
