"""One YAML file as a tree of `Entries`, `Items` and `Text`, within limits."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from pipeline.zoo.text.environment import reads_a_variable, substitute
from pipeline.zoo.text.tree import Entries, Items, Place, Problems, Text, weight

MAX_FILE_BYTES = 2 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 500_000  # with every alias expanded

_NULLS = ("", "~", "null", "Null", "NULL")
_STRING_TAG = "tag:yaml.org,2002:str"
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


class _Unreadable(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


class _Anchored(NamedTuple):
    value: Any
    values: int
    depth: int


def parse_file(file: Path, problems: Problems) -> Any:
    """The file's one document: a mapping or a list. None, with a problem added, if it has no such thing."""
    with file.open("rb") as stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    try:
        document = _parse(file, _decode(content), problems)
        if isinstance(document, Entries | Items):
            return document
        cause = "the file is empty" if document is None else "the file has no keys"
        problems.add(Place(file, 1), f"{cause}. A zoo has output:, targets: and models:.")
    except _Unreadable as error:
        problems.add(Place(file, error.line), error.message)
    return None


def _decode(content: bytes) -> str:
    if len(content) > MAX_FILE_BYTES:
        raise _Unreadable(1, f"the file is larger than {MAX_FILE_BYTES >> 20} MiB. Split it with include:.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _Unreadable(line, "this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def _parse(file: Path, text: str, problems: Problems) -> Any:
    try:
        return _Builder(file, YAML(typ="safe", pure=True).parse(text), problems).document()
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _Unreadable(
            line, f"YAML does not allow the character U+{error.character:04X}. Remove it."
        ) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text.splitlines()) from None


def _syntax_error(error: MarkedYAMLError, lines: list[str]) -> _Unreadable:
    # The parser's own message quotes the line, which may hold a secret.
    index = (error.problem_mark or error.context_mark).line
    line = lines[index] if index < len(lines) else ""
    cause = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != index:
        cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    if "\t" in line:
        remedy = "Use spaces, not tabs."
    elif "\xa0" in "".join(lines[max(index - 1, 0) : index + 1]):
        remedy = "Replace the no-break space on this line or the one above with a plain space."
    elif "${" in line or "{match}" in line:
        remedy = "Put quotes around a value that holds ${...} or {match}."
    else:
        remedy = "Check the indentation, brackets and quotes."
    return _Unreadable(index + 1, f"{cause}. {remedy}")


class _Builder:
    """Builds from the parser's events, so that a limit stops the parser as soon as it is passed."""

    def __init__(self, file: Path, stream: Iterator[events.Event], problems: Problems) -> None:
        self._file = file
        self._stream = stream
        self._problems = problems
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0
        self._deepest = 0

    def document(self) -> Any:
        found = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent):
                value = self._value(event, depth=1)
                if found is not None and value is not None:
                    message = "a second YAML document starts here. Remove the --- above, or use include:."
                    raise _Unreadable(self._place(event).line, message)
                found = value if found is None else found
        return found

    def _place(self, event: Any) -> Place:
        return Place(self._file, event.start_mark.line + 1)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _Unreadable(self._place(event).line, f"values nest over {MAX_DEPTH} deep. Flatten them.")
        if self._values > MAX_VALUES:
            message = f"with its aliases expanded the file has over {MAX_VALUES:,} values. Use fewer aliases."
            raise _Unreadable(self._place(event).line, message)

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, events.AliasEvent):
            return self._alias(event, depth)
        if event.tag and event.tag not in _CORE_TAGS:
            self._problems.add(self._place(event), f"the tag {event.tag} is not supported. Remove it.")
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, depth)
        value: Any
        if isinstance(event, events.MappingStartEvent):
            value = self._mapping(event, depth)
        elif isinstance(event, events.SequenceStartEvent):
            value = Items(self._place(event), (self._value(item, depth + 1) for item in self._children()))
        else:
            value = self._scalar(event)
            self._count(event, weight(value) - 1, depth)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(
                value, self._values - values_before, self._deepest - depth
            )
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _children(self) -> Iterator[events.Event]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _Unreadable(
                self._place(event).line,
                f"*{event.anchor} refers to no finished anchor above it in this file. "
                f"Define &{event.anchor} first, or put quotes around a value that starts with *.",
            )
        anchored = self._anchors[event.anchor]
        self._count(event, anchored.values, depth + anchored.depth)
        return anchored.value

    def _scalar(self, event: Any) -> Text | None:
        place = self._place(event)
        quoted = bool(event.style) or event.tag == _STRING_TAG
        scalar = Text.at(place, event.value, quoted)
        if "${" in event.value:
            template = event.value if reads_a_variable(event.value) else None
            scalar = Text.at(place, substitute(event.value, place, self._problems), quoted, template)
            self._problems.may_quote(place, scalar)
        return None if scalar in _NULLS and not quoted else scalar

    def _mapping(self, start: Any, depth: int) -> Entries:
        own, inherited = Entries(self._place(start)), []
        for event in self._children():
            key, value = self._value(event, depth + 1), self._value(next(self._stream), depth + 1)
            if not isinstance(key, Text):
                message = "a key must be a word. Put quotes around it, or around a value that starts with {."
                self._problems.add_root_cause(self._place(event), message)
            elif key == "<<" and not key.quoted:
                inherited += value if isinstance(value, Items) else [value]
                if not all(isinstance(other, Entries) for other in inherited):
                    raise _Unreadable(key.place.line, "<< merges only mappings. Give it an alias of one.")
            elif key in own:
                first = own.place_of(key).line
                self._problems.add(
                    key.place, f"the key '{key}' is already on line {first}. Keep one of them."
                )
            else:
                own[key] = value
                self._problems.may_quote(key.place, value)
        return _merged(own, inherited)


def _merged(own: Entries, inherited: list[Entries]) -> Entries:
    """Merged keys come first, as order matters for inputs. A mapping's own value wins, then the earliest."""
    if not inherited:
        return own
    keys = dict.fromkeys(key for entries in (*inherited, own) for key in entries)
    winners = {key: (key, value) for entries in (*reversed(inherited), own) for key, value in entries.items()}
    return Entries(own.place, (winners[key] for key in keys))
