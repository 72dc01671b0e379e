"""Messages name a zoo's keys. Whoever wrote no zoo is told of flags or arguments instead."""

import json
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.zoo.one_model.request import OPTIONS, Keys, Setting
from pipeline.zoo.one_model.yaml_text import Typed, on_one_line
from pipeline.zoo.schema import Model

_OPTION_OF = {keys: name for name, keys in OPTIONS.items()} | {
    ("data",): "data",
    ("targets",): "target",
    **{(name,): name for name in ("name", "output", "backend")},
}
_FLAG_OF = {keys: f"--{name.replace('_', '-')}" for keys, name in _OPTION_OF.items()} | {
    ("source",): "SOURCE",
    ("architecture",): "--architecture",
    ("architecture", "factory"): "--architecture",
    ("trust_pickle",): "--trust-pickle",
    ("trust_remote_code",): "--trust-remote-code",
}
_FLAG_OF_ENTRIES = {("inputs",): "--input", ("dims",): "--dim", ("architecture", "args"): "--arg"}
_SHORT_FOR = {"args": "architecture.args", "columns": "data.columns", "max_drop": "quality.max_drop"}

_KEY = rf"(?:{'|'.join([*Model.known_keys(), *_SHORT_FOR, 'output', 'backend'])})(?:\.\w+)*"
_MENTION = re.compile(
    rf"(?<!\()`({_KEY}(?::[^`]*)?)`"  # one in brackets quotes the model's code
    rf"|^({_KEY})(?=: | is | must | takes )"  # how the schema starts a message
    r"|(?<![`'\w])((?:data|dims): \{.*\}|(?:dims|architecture|base):(?=[.,])|(?<!, )keep_float\b)",
    re.MULTILINE,
)


def in_flags(text: str) -> str:
    return _reworded(text, _as_flag)


def in_arguments(text: str) -> str:
    return _reworded(text, _as_argument).replace("--accept-breaking", "`accept_breaking=True`")


def _reworded(text: str, spell: Callable[[Keys, Any], str]) -> str:
    def spelt(mention: re.Match[str]) -> str:
        path, _, value = next(filter(None, mention.groups())).partition(":")
        try:
            settings = _leaves(tuple(_SHORT_FOR.get(path, path).split(".")), Typed.read(value).value)
        except ValueError:
            return mention[0]
        return " ".join(f"`{spell(*setting)}`" for setting in settings)

    text = re.sub(r"Add '\w+:' with its value", "Give it", text.replace(" in the zoo", ""))
    return _MENTION.sub(spelt, text)


def _leaves(keys: Keys, value: Any) -> Iterator[Setting]:
    if isinstance(value, dict) and keys[:-1] not in _FLAG_OF_ENTRIES:
        for key, item in value.items():
            yield from _leaves((*keys, str(key)), item)
    else:
        yield keys, value


def _as_flag(keys: Keys, value: Any) -> str:
    if flag := _FLAG_OF.get(keys):
        if value is None or value is True:
            return flag
        return f"{flag} {shlex.quote(','.join(map(str, value)) if isinstance(value, list) else str(value))}"
    section = next((each for each in _FLAG_OF_ENTRIES if keys[: len(each)] == each), ())
    flag, name = _FLAG_OF_ENTRIES.get(section, "--set"), ".".join(keys[len(section) :])
    if value is None:
        return f"{flag} {name}".rstrip()
    return f"{flag} {shlex.quote(f'{name}={on_one_line(value)}')}"


def _as_argument(keys: Keys, value: Any) -> str:
    name, below = (_OPTION_OF[keys], ()) if keys in _OPTION_OF else (keys[0], keys[1:])
    if value is None:
        return name + "".join(f"[{key!r}]" for key in below)
    for key in reversed(below):
        value = {key: value}
    return f"{name}={json.loads(json.dumps(value, default=str))!r}".replace("'...'", "...")
