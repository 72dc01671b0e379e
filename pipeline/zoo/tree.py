"""YAML values that remember where they were written, and the problems found in them."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from pipeline.errors import ZooError

MAX_PROBLEMS = 100


class Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Text(str):
    """A scalar as it was spelt. The key it stands under decides its type, so `3.10` can be a name."""

    place: Place
    quoted: bool

    @classmethod
    def at(cls, place: Place, text: str, quoted: bool = False) -> Self:
        scalar = cls(text)
        scalar.place, scalar.quoted = place, quoted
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

    def set(self, key: str, value: Any) -> None:
        """Unlike assignment, this replaces the key too, and with it the key's place."""
        self.pop(key, None)
        self[key] = value


def weight(value: Any) -> int:
    """How many values a tree counts as, towards the limits. Long texts count as several."""
    if isinstance(value, dict):
        return 1 + sum(weight(key) + weight(item) for key, item in value.items())
    return 1 + (sum(map(weight, value)) if isinstance(value, list) else len(value or "") // 100)


class Problems:
    """Everything wrong with a zoo, so that one attempt shows it all."""

    def __init__(self) -> None:
        self._found: dict[tuple[Place, str], None] = {}
        self._explained: set[Place] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, place: Place, message: str) -> None:
        self._found[place, message] = None
        if len(self._found) > MAX_PROBLEMS:
            raise self.error()

    def add_root_cause(self, place: Place, message: str) -> None:
        """A problem that leaves a value unusable: what else is wrong with the value is not worth saying."""
        self.add(place, message)
        self._explained.add(place)

    def add_unless_explained(self, place: Place, message: str) -> None:
        if place not in self._explained:
            self.add(place, message)

    def error(self) -> ZooError:
        found = sorted(self._found, key=lambda problem: problem[0])
        lines = [f"{place}: {message}" for place, message in found[:MAX_PROBLEMS]]
        if len(found) > MAX_PROBLEMS:
            lines.append("There are more problems than these.")
        return ZooError("\n".join(lines))


def suggestion(word: str, known: Iterable[str]) -> str:
    """The remedy for a word that is not one of those known."""
    by_lower_case = {str(name).lower(): str(name) for name in known}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    if close:
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    return f"Use one of: {', '.join(by_lower_case.values())}."
