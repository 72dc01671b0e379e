"""YAML values that remember where they were written, and the problems found in them."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from pipeline.core.errors import ZooError

MAX_PROBLEMS = 100
_LEAST_QUOTED, _MOST_QUOTED = 24, 2000  # characters of a long value, escapes included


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

    def set(self, key: str, value: Any) -> None:
        """Unlike assignment, this replaces the key too, and with it the key's place."""
        self.pop(key, None)
        self[key] = value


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


def _with_template(message: str, text: Text) -> str:
    """Messages quote a value as it is, escaped or as a path, and cut a long one short."""
    path = os.path.normpath(text.place.file.parent / os.path.expanduser(text))  # noqa: PTH111
    for form in (path, repr(str(text))[1:-1], str(text)):
        rest = "".join(f"{re.escape(character)}?" for character in form[_LEAST_QUOTED:_MOST_QUOTED])
        whole = rf"(?<![\w{{]){re.escape(form)}(?!\w)"
        pattern = f"{whole}|{re.escape(form[:_LEAST_QUOTED])}{rest}" if rest else whole
        message = re.sub(pattern, lambda _: str(text.template), message)
    return message


class Problems:
    """Everything wrong with a zoo, so that one attempt shows it all."""

    def __init__(self) -> None:
        self._found: dict[tuple[Place, str], None] = {}
        self._explained: set[Place] = set()
        self._written: dict[Place, list[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def may_quote(self, place: Place, written: Any) -> None:
        """A problem at this place is about these values, and must not show what the environment gave."""
        self._written.setdefault(place, []).append(written)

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
        lines = [f"{place}: {self._as_written(place, message)}" for place, message in found[:MAX_PROBLEMS]]
        if len(found) > MAX_PROBLEMS:
            lines.append("There are more problems than these.")
        return ZooError("\n".join(lines))

    def _as_written(self, place: Place, message: str) -> str:
        for text in sorted(set(from_environment(self._written.get(place))), key=len, reverse=True):
            message = _with_template(message, text)
        return message


def suggestion(word: str, known: Iterable[str]) -> str:
    """The remedy for a word that is not one of those known."""
    by_lower_case = {str(name).lower(): str(name) for name in known}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    if close:
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    return f"Use one of: {', '.join(by_lower_case.values())}."
