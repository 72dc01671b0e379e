"""JSON files that carry their format version and their own checksum."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.core.errors import FleetError
from pipeline.store.artifact import digest_of

FORMAT_VERSION = 1


class DamagedError(FleetError):
    """A published file is not what was written."""


def seal(content: Mapping[str, Any]) -> bytes:
    sealed = json.loads(
        json.dumps({"format_version": FORMAT_VERSION, **content}), parse_constant=lambda _: None
    )
    return (json.dumps({**sealed, "checksum": digest_of(sealed)}, indent=2) + "\n").encode()


def unseal(data: bytes, uri: str, *, strict: bool = True) -> dict[str, Any]:
    """The content without the seal. If `strict`, any byte that differs from what `seal` wrote is an error."""
    remedy = "Restore it, or publish again with `convert-fleet run --force`."
    try:
        content = json.loads(data)
        checksum = content.pop("checksum", None)
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise DamagedError(f"{uri} is damaged: it is not a JSON object", remedy) from None
    if checksum == digest_of(content) and content.get("format_version") != FORMAT_VERSION:
        cause = f"{uri} has format version {content.get('format_version')}, and this convert-fleet reads"
        raise FleetError(f"{cause} version {FORMAT_VERSION}", "Upgrade convert-fleet.")
    content.pop("format_version", None)
    if strict and seal(content) != data:
        raise DamagedError(f"{uri} is damaged: it does not match its checksum", remedy)
    return content
