"""Writing a zoo that reads back as it was given, and reading a value that was typed as YAML."""

import io
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from pipeline.core.errors import UsageError
from pipeline.zoo.text.parsing import MAX_DEPTH
from pipeline.zoo.text.tree import Place, Text
from pipeline.zoo.values import typed


@dataclass(frozen=True)
class Typed:
    """A value in YAML, which means what it would in a zoo, `${NAME}` included. All other text stays text."""

    value: Any

    @classmethod
    def read(cls, text: str) -> "Typed":
        try:
            return cls(_yaml().load(text))
        except (YAMLError, ValueError):
            raise ValueError("is not valid YAML") from None  # which would quote what may be a secret


def document(output: str, targets: Mapping[str, Any], model: Mapping[str, Any]) -> str:
    return _dumped({"output": _node(output), "targets": _lines(targets), "models": [_lines(model)]})


def on_one_line(value: Any) -> str:
    return _dumped(_node([value])).strip()[1:-1]


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width, yaml.max_depth = True, sys.maxsize, MAX_DEPTH
    yaml.indent(sequence=4, offset=2)
    return yaml


def _dumped(node: Any) -> str:
    _yaml().dump(node, text := io.StringIO())
    return text.getvalue()


def _lines(section: Mapping[str, Any]) -> dict[str, Any]:
    return {_node(key): _node(value) for key, value in section.items()}


def _node(value: Any) -> Any:
    node: CommentedMap | CommentedSeq
    match value:
        case Typed():
            return value.value
        case str() | os.PathLike():
            text = str(os.fspath(value)).replace("${", "$${")
            stays_text = isinstance(typed(Text.at(Place(Path(), 0), text)), str) and text.isprintable()
            return text if stays_text else DoubleQuotedScalarString(text)
        case None | bool():
            return value
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)
        case Mapping():
            node = CommentedMap(_lines(value))
        case list() | tuple():
            node = CommentedSeq(map(_node, value))
        case _:
            raise UsageError(
                f"An argument holds a {type(value).__name__}",
                "Give text, numbers, lists and dicts. Name code as 'file.py:function'.",
            )
    node.fa.set_flow_style()
    return node
