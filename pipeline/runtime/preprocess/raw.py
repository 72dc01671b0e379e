"""The forms of raw data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

RawKind = Literal["images", "text", "audio"]  # what a model's preprocessing takes


@dataclass(frozen=True)
class Chat:
    """A conversation, which a decoder's chat template makes a text of."""

    messages: list[dict[str, Any]]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def is_media(value: Any) -> bool:
    """A file, its bytes, or a PIL image."""
    return isinstance(value, Path | bytes) or hasattr(value, "getbands")
