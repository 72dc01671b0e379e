"""Everything wrong with a zoo, each with its line and without what the environment gave."""

import os
import re
from typing import Any

from pipeline.core.errors import ZooError
from pipeline.zoo.text.tree import Place, Text, from_environment

MAX_PROBLEMS = 100
_LEAST_QUOTED, _MOST_QUOTED = 24, 2000  # characters of a long value, escapes included


class Problems:
    """They are collected, so that one attempt shows them all."""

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


def _with_template(message: str, text: Text) -> str:
    """Messages quote a value as it is, escaped or as a path, and cut a long one short."""
    path = os.path.normpath(text.place.file.parent / os.path.expanduser(text))  # noqa: PTH111
    for form in (path, repr(str(text))[1:-1], str(text)):
        rest = "".join(f"{re.escape(character)}?" for character in form[_LEAST_QUOTED:_MOST_QUOTED])
        whole = rf"(?<![\w{{]){re.escape(form)}(?!\w)"
        pattern = f"{whole}|{re.escape(form[:_LEAST_QUOTED])}{rest}" if rest else whole
        message = re.sub(pattern, lambda _: str(text.template), message)
    return message
