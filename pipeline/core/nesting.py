"""Dotted names, such as `features.user` and `xs.0`, for what lies in dicts, lists and dataclasses."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any


def entries_of(value: Any) -> dict[str, Any] | None:
    """None for what is not a container."""
    if isinstance(value, Mapping):
        return {str(key): entry for key, entry in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return {str(key): value[i] for i, key in enumerate(getattr(value, "_fields", range(len(value))))}
    return None


def holds_any(key: str, names: Collection[str]) -> bool:
    return any(name.startswith(f"{key}.") for name in names)


def dotted(found: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Opens only the containers that `names` reach into, since any other list may be an array."""
    flat: dict[str, Any] = {}
    for key, value in found.items():
        entries = entries_of(value) if key not in names and holds_any(key, names) else None
        if entries is None:
            flat[key] = value
            continue
        if isinstance(value, tuple) and any(f"{name}.".startswith(f"{key}.0.") for name in names):
            entries = {str(position): entry for position, entry in enumerate(value)}
        flat |= dotted({f"{key}.{part}": entry for part, entry in entries.items()}, names)
    return flat
