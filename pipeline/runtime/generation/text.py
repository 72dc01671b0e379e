"""Between texts and tokens, with a release's own tokenizer."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from pipeline.core.errors import ModelError, SampleError, import_extra
from pipeline.runtime.generation.chat import ChatTemplate

_PARTIAL = "\ufffd"  # what the bytes of an unfinished character decode to
_LONGEST_WAIT = 16  # tokens. So many that make no character at all never will.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise ModelError(
                "The release has no tokenizer.json in its assets",
                "Tokenize by yourself and call `generate_ids`, or add that file to the checkpoint.",
            )
        self._folder = folder
        library = import_extra("tokenizers", "hub", "Generating text")
        self._tokenizer = library.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {number: token.content for number, token in added.items() if token.special}
        is_bpe = isinstance(self._tokenizer.model, library.models.BPE)  # whose spaces are all meant
        self._tidies = self._config.get("clean_up_tokenization_spaces") and not is_bpe

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise SampleError("its text holds half of a character", "Repair or remove it.") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> list[int]:
        text = self._template.render(messages, arguments)
        if self._config.get("sanitize_control_tokens"):
            said = json.dumps(list(messages), ensure_ascii=False)
            if found := next((token for token in self._special.values() if token in said), None):
                raise SampleError(f"a message holds {found}, which this model keeps for itself", "Remove it.")
        return self.encode(text, add_special_tokens=False)

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of the tokens as they come, in whole characters, without the special ones."""
        decoded = self._decoded(tokens, after)
        return _tidied(decoded) if self._tidies else decoded

    def _decoded(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        """A token's text depends on its neighbour, as with the space before a word.

        So each piece is decoded with the one before it, or with the end of the text that it comes `after`.
        """
        window = [token for token in after if token not in self._special][-_LONGEST_WAIT:]
        while window[1:] and self._tokenizer.decode(window).startswith(_PARTIAL):
            del window[0]
        done, before, new = len(window), self._tokenizer.decode(window), ""
        for token in tokens:
            if token in self._special:
                continue
            window.append(token)
            new = self._tokenizer.decode(window)[len(before) :]
            is_hopeless = len(window) - done >= _LONGEST_WAIT and not new.strip(_PARTIAL)
            if is_hopeless or (new and not new.endswith(_PARTIAL)):
                yield new
                window = window[done:]
                done, before, new = len(window), self._tokenizer.decode(window), ""
        if new:
            yield new

    @cached_property
    def _config(self) -> dict[str, Any]:
        file = self._folder / "tokenizer_config.json"
        return json.loads(file.read_bytes()) if file.is_file() else {}

    @cached_property
    def _template(self) -> ChatTemplate:
        file = self._folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.is_file() else self._config.get("chat_template")
        if not isinstance(source, str):
            raise SampleError("it is a list of messages, and the model has no chat template", "Give a text.")
        named = {name: token for name, token in self._config.items() if name.endswith("_token")}
        texts = {
            name: token["content"] if isinstance(token, dict) else token for name, token in named.items()
        }
        return ChatTemplate(source, {name: text for name, text in texts.items() if isinstance(text, str)})


def _tidied(pieces: Iterable[str]) -> Iterator[str]:
    """Without the space before punctuation. A piece waits while a space near its end may still have to go."""
    waiting: list[str] = []
    for piece in pieces:
        waiting.append(piece)
        if " " not in "".join(waiting[-3:])[-3:]:
            yield _tidy("".join(waiting))
            waiting = []
    if waiting:
        yield _tidy("".join(waiting))


def _tidy(text: str) -> str:
    return reduce(lambda text, spaced: text.replace(spaced, spaced.strip()), _SPACED, text)
