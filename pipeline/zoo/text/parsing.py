"""One YAML file as a tree of `Entries`, `Items` and `Text`, within limits."""

import json
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from pipeline.zoo.text.environment import substituted
from pipeline.zoo.text.problems import Problems
from pipeline.zoo.text.tree import Entries, Items, Place, Text, listed, weight

MAX_FILE_BYTES = 2 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 500_000  # with every alias expanded

_TOO_DEEP = f"values nest over {MAX_DEPTH} deep. Flatten them, and keep an alias out of its own anchor."
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {
    "?",
    *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")),
}


class _Unreadable(Exception):
    """The line, and the message."""


class _Untyped(VersionedResolver):
    """Gives no value a type: the schema does, once the environment's values are in."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Tag:
        return Tag(suffix="?")


def parse_file(file: Path, problems: Problems) -> Entries | Items | None:
    with file.open("rb") as stream:
        return parse(stream.read(MAX_FILE_BYTES + 1), file, problems)


def parse(content: bytes, file: Path, problems: Problems) -> Entries | Items | None:
    """The one document. None, with a problem added, if it has no mapping or list."""
    try:
        values = map(_Builder(file, problems).value, _documents(content))
        document, *others = [value for value in values if value is not None] or [None]
        if others:
            message = "a second YAML document starts here. Remove the --- above, or use include:."
            raise _Unreadable(others[0].place.line, message)
        if not isinstance(document, Entries | Items):
            cause = "the file is empty" if document is None else "the file has no keys"
            raise _Unreadable(1, f"{cause}. A zoo has output:, targets: and models:.")
        return document
    except _Unreadable as error:
        problems.add(Place(file, error.args[0]), error.args[1])
        return None


def _documents(content: bytes) -> list[Node]:
    if len(content) > MAX_FILE_BYTES:
        raise _Unreadable(1, f"the file is larger than {MAX_FILE_BYTES >> 20} MiB. Split it with include:.")
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.max_depth = _Untyped, MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        text = content.decode(json.detect_encoding(content))  # ruamel.yaml needs a byte-order mark in UTF-16.
        return list(yaml.compose_all(text))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _Unreadable(line, "this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    except ReaderError as error:
        message = f"YAML does not allow the character U+{error.character:04X}. Remove it."
        raise _Unreadable(text.count("\n", 0, error.position) + 1, message) from None
    except MaxDepthExceededError as error:
        raise _Unreadable(error.problem_mark.line + 1, _TOO_DEEP) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text.splitlines()) from None


def _syntax_error(error: MarkedYAMLError, lines: list[str]) -> _Unreadable:
    # The parser's own message quotes the line, which may hold a secret.
    index = (error.problem_mark or error.context_mark).line
    line = lines[index] if index < len(lines) else ""
    cause = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != index:
        cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    if "undefined alias" in cause:
        remedy = "Define its anchor further up in this file, or put quotes around a value that starts with *."
    elif "\t" in line:
        remedy = "Use spaces, not tabs."
    elif "\xa0" in "".join(lines[max(index - 1, 0) : index + 1]):
        remedy = "Replace the no-break space on this line or the one above with a plain space."
    elif "${" in line or "{match}" in line:
        remedy = "Put quotes around a value that holds ${...} or {match}."
    else:
        remedy = "Check the indentation, brackets and quotes."
    return _Unreadable(index + 1, f"{cause}. {remedy}")


class _Builder:
    def __init__(self, file: Path, problems: Problems) -> None:
        self._file = file
        self._problems = problems
        self._values = 0
        self._built: dict[tuple[Node, int], tuple[Any, int]] = {}

    def value(self, node: Node, depth: int = 1) -> Any:
        """An alias gives the same node again. Its value is shared, but counts towards the limits anew."""
        place, before = Place(self._file, node.start_mark.line + 1), self._values
        if depth > MAX_DEPTH:
            raise _Unreadable(place.line, _TOO_DEEP)
        if node.tag not in _TAGS:
            self._problems.add(place, f"the tag {node.tag} is not supported. Remove it.")
        if (node, depth) not in self._built:
            value: Any
            if isinstance(node, SequenceNode):
                value = Items(place, (self.value(item, depth + 1) for item in node.value))
            elif isinstance(node, MappingNode):
                value = self._mapping(node, place, depth)
            else:
                value = self._scalar(node, place)
            own = weight(value) if isinstance(value, Text) else 1
            self._built[node, depth] = value, self._values - before + own
        value, count = self._built[node, depth]
        self._values = before + count
        if self._values > MAX_VALUES:
            message = f"with its aliases expanded the file has over {MAX_VALUES:,} values. Use fewer aliases."
            raise _Unreadable(place.line, message)
        return value

    def _scalar(self, node: Any, place: Place) -> Text | None:
        scalar = Text.at(place, node.value, quoted=bool(node.style) or str(node.tag).endswith(":str"))
        if "${" in scalar:
            scalar = substituted(scalar, self._problems)
        return None if scalar in _NULLS and not scalar.quoted else scalar

    def _mapping(self, node: MappingNode, place: Place, depth: int) -> Entries:
        own, inherited = Entries(place), []
        for key_node, value_node in node.value:
            key, value = self.value(key_node, depth + 1), self.value(value_node, depth + 1)
            if not isinstance(key, Text):
                message = "a key must be a word. Put quotes around it, or around a value that starts with {."
                self._problems.add_root_cause(Place(self._file, key_node.start_mark.line + 1), message)
            elif key == "<<" and not key.quoted:
                inherited += listed(value)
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
        # Merged keys come first, as order matters for inputs. A mapping's own value wins, then the earliest.
        winners = {item[0]: item for entries in (*reversed(inherited), own) for item in entries.items()}
        return Entries(place, (winners[key] for entries in (*inherited, own) for key in entries))
