"""Data that holds both images and texts, of which each of a model's two towers takes its own part."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.convert.data.records import MEDIA_SUFFIXES, RawKind, is_media

_NAMES_A_FILE = re.compile(r"(image|img|photo|picture|file|file_?name|path|url|\bid|_id)s?$", re.IGNORECASE)


def parts_of(value: Any, raw: RawKind) -> Iterator[Any]:
    """The texts or the images in a pair, in a list of captions, or in a batch of either."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from parts_of(item, raw)
    elif isinstance(value, str):
        if raw == "text" and Path(value).suffix.lower() not in MEDIA_SUFFIXES["images"]:
            yield value
    elif raw == "images" and (is_media(value) or getattr(value, "ndim", 0) >= 3):
        yield value


def without_file_columns(names: Sequence[str]) -> list[str]:
    """In a table, the name or address of a row's image is text too."""
    return [name for name in names if not _NAMES_A_FILE.search(name.strip())]
