"""Whom to notify, as far as that can be read from a zoo that fails its check."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.core.errors import FleetError
from pipeline.zoo.locations import local_path
from pipeline.zoo.schema import Bucket, Notify
from pipeline.zoo.text.parsing import parse_file
from pipeline.zoo.text.problems import Problems


def read_recipients(path: str | os.PathLike[str]) -> tuple[Notify, dict[str, Bucket]]:
    """Each recipient that is written rightly, and the buckets' settings."""
    try:
        file = Path(local_path(os.fspath(path)))
        main = parse_file(file, Problems()) if file.is_file() else None  # a pipe can be read only once
    except (FleetError, OSError, ValueError):
        main = None
    if not isinstance(main, dict) or not isinstance(written := main.get("notify"), dict):
        return Notify(), {}
    usable: dict[str, Any] = {}
    for key, value in written.items():
        with suppress(ValidationError):
            if "${" not in str(value):  # a variable that is not set stays as it was written
                usable[str(key)] = getattr(Notify.model_validate({key: value}), key)
    try:
        buckets = TypeAdapter(dict[str, Bucket]).validate_python(main.get("buckets") or {})
    except ValidationError:
        buckets = {}
        if "://" in (usable.get("prometheus") or ""):  # it might go to the wrong server
            del usable["prometheus"]
    return Notify.model_construct(**usable), buckets
