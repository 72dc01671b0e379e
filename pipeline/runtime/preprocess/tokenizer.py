"""A saved tokenizer, read without transformers wherever it has a `tokenizer.json`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.errors import import_extra

_FILE, _SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    is_cut: bool


class FileTokenizer:
    """Gives the tokens that transformers gives, which also ignores the file's own padding and truncation."""

    def __init__(self, folder: Path, longest: int) -> None:
        library = import_extra("tokenizers", "hub", "Tokenizing text")
        file = folder / _SETTINGS_FILE
        settings = json.loads(file.read_bytes()) if file.is_file() else {}
        self._tokenizer = library.Tokenizer.from_file(str(folder / _FILE))
        side = settings.get("truncation_side") or (self._tokenizer.truncation or {}).get("direction", "right")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(longest, direction=side)
        self._tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self.pad_id, self.end_id = (
            self._id_of(settings.get("pad_token")),
            self._id_of(settings.get("eos_token")),
        )
        self.own_limit: float = settings.get("model_max_length") or math.inf

    def __call__(self, texts: Sequence[str], *, add_special_tokens: bool) -> Tokens:
        """Of one text or one pair. As in transformers, a pair whose second text is empty is one text."""
        first, *second = texts
        made = self._tokenizer.encode(first, *filter(None, second), add_special_tokens=add_special_tokens)
        return Tokens(made.ids, made.type_ids, bool(made.overflowing))

    def _id_of(self, token: str | dict[str, Any] | None) -> int | None:
        content = token["content"] if isinstance(token, dict) else token
        return self._tokenizer.token_to_id(content) if content else None


class PythonTokenizer:
    """One that exists only as transformers' code, such as ByT5's."""

    def __init__(self, folder: Path, longest: int) -> None:
        self._tokenizer, self._longest = transformers_tokenizer(folder), longest
        self.pad_id, self.end_id = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id
        self.own_limit: float = self._tokenizer.model_max_length

    def __call__(self, texts: Sequence[str], *, add_special_tokens: bool) -> Tokens:
        options = {"add_special_tokens": add_special_tokens, "return_token_type_ids": True, "verbose": False}
        made = self._tokenizer(*texts, **options)
        if is_cut := len(made["input_ids"]) > self._longest:
            made = self._tokenizer(*texts, truncation=True, max_length=self._longest, **options)
        return Tokens(made["input_ids"], made["token_type_ids"], is_cut)


def read_tokenizer(folder: Path, longest: int) -> FileTokenizer | PythonTokenizer:
    return (FileTokenizer if (folder / _FILE).is_file() else PythonTokenizer)(folder, longest)


def transformers_tokenizer(folder: Path) -> Any:
    transformers = import_extra("transformers", "hub", "This model's tokenizer")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
