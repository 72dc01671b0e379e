"""JSON files that carry their format version and their own checksum."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from pipeline.core.errors import FleetError
from pipeline.store.artifact import digest_of

_UPGRADE = "Upgrade convert-fleet."
_T = TypeVar("_T")


class DamagedError(FleetError):
    """A published file is not what was written."""


def seal(content: Mapping[str, Any], version: int = 1) -> bytes:
    sealed = json.loads(json.dumps({"format_version": version, **content}), parse_constant=lambda _: None)
    return (json.dumps({**sealed, "checksum": digest_of(sealed)}, indent=2) + "\n").encode()


def unseal(data: bytes, uri: str, *, strict: bool = True, newest: int = 1) -> dict[str, Any]:
    """The content without its checksum. If `strict`, any byte that `seal` did not write is an error."""
    remedy = "Restore it, or publish again with `convert-fleet run --force`."
    try:
        content = json.loads(data)
        checksum = content.pop("checksum", None)
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise DamagedError(f"{uri} is damaged: it is not a JSON object", remedy) from None
    version = content.get("format_version")
    if checksum == digest_of(content) and version not in range(1, newest + 1):
        cause = (
            f"{uri} has format version {version}, and the newest that this convert-fleet reads is {newest}"
        )
        raise FleetError(cause, _UPGRADE)
    if strict and seal(content) != data:
        raise DamagedError(f"{uri} is damaged: it does not match its checksum", remedy)
    return content


def typed(content: Mapping[str, Any], kind: type[_T], uri: str) -> _T:
    """For a file that matched its checksum, so that what does not fit is newer, and not damaged."""
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise FleetError(f"{uri} holds what this convert-fleet cannot read ({error})", _UPGRADE) from None
