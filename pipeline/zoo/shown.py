"""The resolved zoo as JSON that is safe to print."""

import re
from typing import Any

from pipeline.zoo.schema import Zoo
from pipeline.zoo.text.tree import Text, from_environment, listed
from pipeline.zoo.values import typed

HIDDEN = "<hidden>"

# Only for what is typed into the file itself, where nothing else marks a secret.
_SECRET_KEY = re.compile(
    r"webhook|secret|passw(or)?d|credential|(api|access|private)_?key|^((hf|hub|api|auth|use_auth|access)_)?token$",
    re.IGNORECASE,
)


def without_secrets(zoo: Zoo, written: dict[str, Any]) -> dict[str, Any]:
    """Whatever came from the environment is shown as it was written, and the webhook not at all."""
    shown = _as_written(zoo.model_dump(mode="json"), written)
    notify = shown["notify"] | {"webhook": zoo.notify.webhook and HIDDEN}
    return shown | {"notify": notify, "models": _hidden(shown["models"])}


def _as_written(resolved: Any, written: Any) -> Any:
    """Where a shorthand or a spelling gave the two different forms, all of that part is shown as written."""
    if not any(from_environment(written)):
        return resolved
    if isinstance(resolved, list) and len(resolved) == len(items := listed(written)):
        return [_as_written(*pair) for pair in zip(resolved, items, strict=True)]
    if isinstance(resolved, dict) and isinstance(written, dict):
        affected = [key for key, item in written.items() if any(from_environment([key, item]))]
        if all(key in resolved for key in affected):
            keys = {key: key.template for key in from_environment(affected)}
            return {keys.get(key, key): _as_written(item, written.get(key)) for key, item in resolved.items()}
    return _templates(written)


def _templates(written: Any) -> Any:
    if isinstance(written, dict):
        return {_templates(key): _templates(item) for key, item in written.items()}
    if isinstance(written, list):
        return [_templates(item) for item in written]
    if isinstance(written, Text) and written.template:
        return Text.at(written.place, written.template, template=written.template)
    return typed(written)


def _hidden(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _hidden(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item, key) for item in value]
    is_literal = isinstance(value, str) and not any(from_environment(value))
    if is_literal and (_SECRET_KEY.search(key) or re.match(r"(?!hf:|s3:)[\w+]+://.*[@?]", value)):
        return HIDDEN
    return value
