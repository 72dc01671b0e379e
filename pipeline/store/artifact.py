"""Artifacts: folders of files that are named by their content."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any


def canonical_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest_of(value: Any) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class Blob:
    sha256: str
    size: int
    origin: str | None = None  # a user's own file, read from where it is instead of copied to the cache


@dataclass(frozen=True)
class Artifact:
    """Files by relative path. In a plan, `pending` stands for the output of a stage that has yet to run."""

    files: Mapping[str, Blob] = field(default_factory=dict)
    pending: str | None = None

    @cached_property
    def digest(self) -> str:
        return self.pending or digest_of({path: blob.sha256 for path, blob in self.files.items()})

    @cached_property
    def size(self) -> int:
        return sum(blob.size for blob in self.files.values())

    def subfolder(self, name: str) -> "Artifact":
        """The files under `name/`, so that a stage's key holds only what the stage reads. "" is the whole."""
        if not name:
            return self
        prefix = f"{name.rstrip('/')}/"
        files = {p.removeprefix(prefix): blob for p, blob in self.files.items() if p.startswith(prefix)}
        return Artifact(files, self.pending and f"{self.pending}/{name}")

    def under(self, name: str) -> "Artifact":
        return Artifact({f"{name}/{path}": blob for path, blob in self.files.items()}, self.pending)

    def __or__(self, other: "Artifact") -> "Artifact":
        pending = f"{self.digest}+{other.digest}" if self.pending or other.pending else None
        return Artifact({**self.files, **other.files}, pending)
