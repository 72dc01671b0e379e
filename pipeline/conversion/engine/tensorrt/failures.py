"""The parser's and the builder's errors, in terms of the user's model."""

import re
from collections.abc import Mapping
from typing import Any

from pipeline.core.errors import ModelError
from pipeline.core.wording import shorten, some_of

_MAX_NODES = 5
_MAX_CHARACTERS = 1500  # the stage's log has the whole text
_SOURCE_LINE = re.compile(r" In \w+ at /\S+:\d+")


def parser_failure(parser: Any, logged: str, module_paths: Mapping[str, str]) -> ModelError:
    problems: dict[str, str] = {}
    for index in range(parser.num_errors):
        error = parser.get_error(index)
        where = "the graph"
        if error.node_name():
            where = f"{error.node_operator()} {_locate(error.node_name(), module_paths)}"
        cause = " ".join(error.desc().split())
        # For an operator that it does not have, all that it says is the failed assertion.
        problems.setdefault(where, "it has no such operator" if cause == "false" else cause)
    lines = [f"{where}: {_shorten(cause)}" for where, cause in problems.items()]
    return ModelError(
        f"TensorRT cannot parse {some_of(lines, _MAX_NODES, '; ') or 'the graph: ' + _shorten(logged)}",
        "Use an `onnxruntime` target, end the graph before that node with `outputs:` or `submodule:`, "
        "or add a plugin for it to `builder.plugins`.",
    )


def builder_failure(logged: str, module_paths: Mapping[str, str]) -> ModelError:
    """The builder names no node. Its messages do name layers, which the parser calls after nodes."""
    mentions = {name: _find(name, logged) for name in module_paths if name in logged}
    named = sorted((match.start(), name) for name, match in mentions.items() if match)
    where = some_of([_locate(name, module_paths) for _, name in named], _MAX_NODES, "; ")
    return ModelError(
        f"TensorRT cannot build the engine{' at ' + where if where else ''}: {_shorten(logged)}",
        "Try another precision, smaller or fixed `dims`, a larger `builder.workspace`, or an `onnxruntime` "
        "target. The stage's log has more.",
    )


def _find(name: str, text: str) -> re.Match[str] | None:
    """The whole name, and not the end of a longer module path. Three dots join the ends of a fused run."""
    return re.search(rf"(?<![\w/])(?<!\w\.){re.escape(name)}(?![\w/])", text)


def _locate(node: str, module_paths: Mapping[str, str]) -> str:
    module = module_paths.get(node)
    return f"node '{node}' in module '{module}'" if module and module != node else f"node '{node}'"


def _shorten(text: str) -> str:
    return shorten(_SOURCE_LINE.sub("", text), _MAX_CHARACTERS)
