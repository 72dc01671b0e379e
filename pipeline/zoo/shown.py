"""The resolved zoo as JSON that is safe to print."""

import re
from typing import Any

from pipeline.zoo.schema import Zoo

HIDDEN = "<hidden>"

_SECRET_KEY = re.compile(
    r"webhook|secret|passw(or)?d|credential|(api|access|private)_?key|^((hf|hub|api|auth|use_auth|access)_)?token$",
    re.IGNORECASE,
)


def without_secrets(zoo: Zoo) -> dict[str, Any]:
    """Hides the webhook, and a factory's arguments that are named like secrets or are URLs that hold one."""
    shown = zoo.model_dump(mode="json")
    return shown | {"notify": _hidden(shown["notify"]), "models": _hidden(shown["models"])}


def _hidden(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _hidden(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item, key) for item in value]
    if isinstance(value, str) and (_SECRET_KEY.search(key) or re.match(r"(?!hf:|s3:)[\w+]+://.*[@?]", value)):
        return HIDDEN
    return value
