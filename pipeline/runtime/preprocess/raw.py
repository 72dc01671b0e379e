"""The forms of raw data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

RawKind = Literal["images", "text", "audio"]  # what a model's preprocessing takes
MEDIA_SUFFIXES: dict[RawKind, tuple[str, ...]] = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm"),
    "audio": (".wav", ".flac", ".ogg", ".mp3"),
}
WIDEN = "Split it, give truncate=True, or widen `dims` and run again."


@dataclass(frozen=True)
class Asked:
    """What a caller of `predict` asks of preprocessing."""

    may_cut: bool = False  # to the release's largest size, where the model itself would take more
    prompt_name: str | None = None
    sample_rate: int | None = None  # of recordings that are given as arrays


@dataclass(frozen=True)
class Chat:
    """A conversation, which a decoder's chat template makes a text of."""

    messages: list[dict[str, Any]]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def is_media(value: Any) -> bool:
    """A file, its bytes, or a PIL image."""
    return isinstance(value, Path | bytes) or hasattr(value, "getbands")
