"""Labels that speak of a text's words or characters, moved to its tokens."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.conversion.data.labels.meaning.values import shown
from pipeline.conversion.data.records import SampleError
from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError
from pipeline.core.labels import UNSCORED
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.settings import TextSettings, load_settings
from pipeline.runtime.preprocess.tokenizer import transformers_tokenizer

_TOKENIZED = "Give the token ids as arrays, and the labels by token."


class Aligner:
    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder, self._layout = folder, layout

    @cached_property
    def _settings(self) -> TextSettings:
        settings = load_settings(self._folder)
        assert isinstance(settings, TextSettings)
        return settings

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = transformers_tokenizer(self._folder)
        if not tokenizer.is_fast:
            raise ModelError("The model's tokenizer does not tell where its tokens are in a text", _TOKENIZED)
        return tokenizer

    def tags(self, raw: Any, tags: Sequence[int], inputs: Arrays) -> np.ndarray:
        """A word's first token gets its tag, as in training."""
        texts, tokens = self._tokenized(raw, inputs)
        starts = [word.start() for word in re.finditer(r"\S+", texts[0])]
        starts = starts[len(self._settings.prompt.split()) :]
        if len(starts) != len(tags):
            raise SampleError(
                f"it has {len(starts)} words and {len(tags)} tags",
                "Give one tag for each word. If the words are a column, name it in `data.columns`.",
            )
        by_token = np.full(len(tokens["input_ids"]), UNSCORED)
        for start, tag in reversed(list(zip(starts, tags, strict=True))):
            if (token := tokens.char_to_token(start)) is not None:  # else the text was cut before it
                by_token[token] = tag
        return by_token

    def spans(self, raw: Any, label: Any, inputs: Arrays) -> np.ndarray | None:
        """None if every answer lies where the text was cut off."""
        texts, tokens = self._tokenized(raw, inputs)
        numbered = enumerate(zip(tokens.sequence_ids(), tokens["offset_mapping"], strict=True))
        places = {at: place for at, (text, place) in numbered if text == len(texts) - 1}
        spans, answers = [], _answers(label)
        for answer, hint in answers:
            wanted = answer.lower() if self._settings.lower_case else answer
            # The place that the data gives is only a hint, since spaces around a text are dropped.
            starts = [found.start() for found in re.finditer(f"(?={re.escape(wanted)})", texts[-1])]
            if not starts:
                raise SampleError(f"its answer {shown(answer)} is not in its text", "Correct the answer.")
            start = min(starts, key=lambda each: abs(each - hint))
            end = start + len(wanted)
            # One character may be several tokens, so the last is not simply that of the last character.
            own = [at for at, (first, last) in places.items() if first < end and last > start]
            spans += [[own[0], own[-1]]] if own and max(last for _, last in places.values()) >= end else []
        return None if answers and not spans else np.array(spans, np.int64).reshape(-1, 2)

    def _tokenized(self, raw: Any, inputs: Arrays) -> tuple[list[str], Any]:
        texts = [str(text) for text in np.atleast_1d(np.array(raw, object))]
        texts[0] = self._settings.prompt + texts[0]
        texts = [text.lower() if self._settings.lower_case else text for text in texts]
        longest = self._layout.axis_range(self._layout.signature.inputs[0], -1).max
        padding = self._settings.padding or False
        tokens = self._tokenizer(
            *texts, truncation=True, max_length=longest, padding=padding, return_offsets_mapping=True
        )
        ids = tokens["input_ids"]
        if not any(array.ravel()[: len(ids)].tolist() == ids for array in inputs.values()):
            raise SampleError("its labels cannot be matched with the tokens that the model gets", _TOKENIZED)
        return texts, tokens


def _answers(label: Any) -> list[tuple[str, int]]:
    """Each text with its first character, from SQuAD's two layouts or from plain texts."""
    if isinstance(label, list):
        return [answer for each in label for answer in _answers(each)]
    texts, starts = (
        (label.get("text"), label.get("answer_start")) if isinstance(label, Mapping) else (label, 0)
    )
    texts = texts if isinstance(texts, list) else [texts]
    starts = starts if isinstance(starts, list) else [starts or 0] * len(texts)
    if len(texts) != len(starts) or not all(isinstance(text, str) for text in texts):
        raise SampleError(
            f"its label {shown(label)} is no answer", "Give its text, or text and answer_start."
        )
    return [(text.strip(), int(start)) for text, start in zip(texts, starts, strict=True) if text.strip()]
