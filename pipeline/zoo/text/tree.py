"""YAML values that remember where they were written."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self


class Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Text(str):
    """A scalar as it was spelt. The key it stands under decides its type, so `3.10` can be a name."""

    place: Place
    quoted: bool
    template: str | None  # how it was written, if the environment gave any of it

    @classmethod
    def at(cls, place: Place, text: str, quoted: bool = False, template: str | None = None) -> Self:
        scalar = cls(text)
        scalar.place, scalar.quoted, scalar.template = place, quoted, template
        return scalar


class Items(list):
    def __init__(self, place: Place, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.place = place


class Entries(dict):
    def __init__(self, place: Place, entries: Any = ()) -> None:
        super().__init__(entries)
        self.place = place

    def place_of(self, key: str) -> Place:
        return next((getattr(own, "place", self.place) for own in self if own == key), self.place)


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def weight(value: Any) -> int:
    """How many values a tree counts as, towards the limits. Long texts count as several."""
    if isinstance(value, dict):
        return 1 + sum(weight(key) + weight(item) for key, item in value.items())
    return 1 + (sum(map(weight, value)) if isinstance(value, list) else len(value or "") // 100)


def from_environment(value: Any) -> Iterator[Text]:
    """The keys and values in a tree that hold the value of a variable."""
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from from_environment(item)
    elif isinstance(value, Text) and value.template:
        yield value


def suggestion(word: str, known: Iterable[str]) -> str:
    """The remedy for a word that is not one of those known."""
    by_lower_case = {str(name).lower(): str(name) for name in known}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    if close:
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    return f"Use one of: {', '.join(by_lower_case.values())}."
