"""Text to token ids."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError, SampleError
from pipeline.runtime.preprocess.conforming import for_inputs
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.raw import WIDEN, Asked, Chat, RawKind
from pipeline.runtime.preprocess.settings import TextSettings
from pipeline.runtime.preprocess.stacking import Padding
from pipeline.runtime.preprocess.tokenizer import (
    FileTokenizer,
    PythonTokenizer,
    Tokens,
    read_tokenizer,
    transformers_tokenizer,
)

# A factory's model may call its inputs `ids`, `mask` or `segments`.
_PRODUCT_BY_WORD = {
    "key_padding": "is_padding",  # PyTorch's attention layers mark the padding, not the tokens
    "mask": "attention_mask",
    "type": "token_type_ids",
    "segment": "token_type_ids",
    "position": "position_ids",
}


class TextPreprocessor:
    takes: RawKind = "text"

    def __init__(self, folder: Path, layout: Layout, settings: TextSettings) -> None:
        self._folder = folder
        self._settings = settings
        self._layout = layout
        self._products = {spec.name: _product(spec.name) for spec in layout.signature.inputs}
        self._ids = next((s for s in layout.signature.inputs if not self._products[s.name]), None)

    @cached_property
    def _tokenizer(self) -> Any:
        """transformers' own, for what only a conversion does."""
        return transformers_tokenizer(self._folder)

    @cached_property
    def _tokenize(self) -> FileTokenizer | PythonTokenizer:
        return read_tokenizer(self._folder, self._longest)

    @property
    def _longest(self) -> int:
        return self._layout.axis_range(self._ids, -1).max if self._ids and self._ids.shape else 1

    def is_raw(self, value: Any) -> bool:
        return isinstance(value, Chat) or bool(_texts(value))

    def encode(self, value: Any, asked: Asked | None = None) -> Arrays:
        is_chat = isinstance(value, Chat)
        texts = [self._text_of(value)] if is_chat else _texts(value)
        if len(texts) > 2:
            raise SampleError(f"it is {len(texts)} texts", "Give one text, or one pair, at a time.")
        if self._ids is None or not self._ids.shape:
            raise SampleError("the model has no input for token ids", "Add one, such as input_ids.")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise SampleError(
                "its text holds half of a character, such as an emoji that was cut off",
                "Repair or remove it.",
            ) from None
        texts[0] = self._prompt(asked.prompt_name if asked else None) + texts[0]
        made = self._tokenize(
            [text.lower() if self._settings.lower_case else text for text in texts],
            add_special_tokens=not is_chat,  # a template writes its own
        )
        if asked and not asked.may_cut and made.is_cut and self._longest < self._tokenize.own_limit:
            raise SampleError(f"it is longer than the {self._longest} tokens that the release takes", WIDEN)
        tokens = self._padded(made)
        if not tokens["input_ids"]:
            raise SampleError("its text makes no tokens", "Remove it.")
        tokens["position_ids"] = list(range(len(tokens["input_ids"])))
        tokens["is_padding"] = [1 - kept for kept in tokens["attention_mask"]]
        named = {name: product for name, product in self._products.items() if product}
        named = {self._ids.name: "input_ids", **named}
        produced = {name: np.array([tokens[product]]) for name, product in named.items()}
        return for_inputs(produced, self._layout, stretches=True)

    def _prompt(self, name: str | None) -> str:
        settings = self._settings
        if name is None:
            return settings.prompt
        if name not in settings.prompts:
            known = ", ".join(settings.prompts) or "none"
            raise ModelError(f"The model has no prompt called {name}", f"It has {known}.")
        if not settings.include_prompt and settings.prompts[name] != settings.prompt:
            raise ModelError("The model's graph was made for its default prompt", "Leave out prompt_name.")
        return settings.prompts[name]

    def _padded(self, made: Tokens) -> dict[str, list[int]]:
        missing = self._longest - len(made.ids) if self._settings.padding else 0

        def padded(values: list[int], filler: int = 0) -> list[int]:
            rest = [filler] * missing
            return rest + values if self._settings.padding_side == "left" else values + rest

        return {
            "input_ids": padded(made.ids, self._tokenize.pad_id or 0),
            "token_type_ids": padded(made.types),
            "attention_mask": padded([1] * len(made.ids)),
        }

    def _text_of(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise SampleError("it is a chat, and the model has no chat template", "Give plain texts.")
        is_unanswered = chat.messages[-1]["role"] != "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages, tokenize=False, add_generation_prompt=is_unanswered
            )
        except Exception as error:  # a template raises what it likes
            raise SampleError(
                f"the model's chat template refuses it ({error})", "Give each message a role and a content."
            ) from error

    def made_up(self, sizes: Mapping[str, int], generator: np.random.Generator) -> Arrays:
        row = {}
        for spec in self._layout.signature.inputs:
            if len(spec.shape) != 2:
                continue
            positions = np.arange(spec.shape_with(sizes)[1])[None]
            is_ids = spec is self._ids or spec.name.endswith("input_ids")
            if is_ids and np.dtype(spec.dtype).kind in "iu":
                row[spec.name] = generator.integers(self._tokenizer.vocab_size, size=positions.shape)
            elif product := self._products[spec.name]:
                constant = np.full_like(positions, product == "attention_mask")
                row[spec.name] = positions if product == "position_ids" else constant
        return row

    def padding(self) -> Padding:
        """Without a mask or a pad token the model cannot tell padding, and so is shown none."""
        ids = (self._tokenize.pad_id, self._tokenize.end_id, 0)
        if ids[0] is None and {"attention_mask", "is_padding"}.isdisjoint(self._products.values()):
            return Padding(is_text=True)
        pad_id = next(token for token in ids if token is not None)
        values = {None: pad_id, "is_padding": 1}
        return Padding({name: values.get(product, 0) for name, product in self._products.items()}, True)


def _product(input_name: str) -> str | None:
    return next((product for word, product in _PRODUCT_BY_WORD.items() if word in input_name.lower()), None)


def _texts(value: Any) -> list[str]:
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        value = value.tolist()
    if isinstance(value, str):
        return [str(value)]
    is_texts = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    return list(value) if is_texts else []
