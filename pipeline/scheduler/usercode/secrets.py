"""Hiding values that may be secret in what a user's code printed or raised."""

import json
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote, quote_plus, unquote, urlsplit

# Anything shorter is in most texts by chance, and hiding it would make them unreadable.
_MIN_CHARACTERS = 4
_MIN_DIGITS = 6
UNMISTAKABLE = 8  # characters: such a value is hidden inside longer words too


class Masks:
    """Puts `<NAME>` in place of each named value, however it is quoted."""

    def __init__(self, values: Iterable[tuple[str, Any]], but: Container[str] = ()) -> None:
        self._names = {
            spelling: f"<{name}>"
            for name, value in values
            for text in _texts(value)
            for spelling in _spellings(text)
            if len(spelling) >= _MIN_CHARACTERS and spelling not in but
        }

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._names[found[0]], text) if text and self._names else text

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._names, key=len, reverse=True)
        return re.compile(
            "|".join(
                re.escape(text) if len(text) >= UNMISTAKABLE else rf"(?<!\w){re.escape(text)}(?!\w)"
                for text in longest_first
            )
        )


def _texts(value: Any) -> Iterator[str]:
    """Also the parts that a library prints alone: the token of `Bearer TOKEN`, and an address's password."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value.strip()
        yield from (word for word in value.split() if len(word) >= UNMISTAKABLE and not word.isalpha())
        with suppress(ValueError):
            address = urlsplit(value)
            yield from (address.password or "", unquote(address.password or ""), address.query)
    elif isinstance(value, int) and len(str(value)) >= _MIN_DIGITS:
        yield str(value)


def _spellings(text: str) -> set[str]:
    data = text.encode(errors="replace")
    return {text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(data, safe=""), quote_plus(data)}
