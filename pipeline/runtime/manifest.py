"""`manifest.json`: what a release holds, what it was made from, and what was measured."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from pipeline.core.errors import NotFoundError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.variants import BackendName, Precision, Status, Variant
from pipeline.runtime.current import RELEASE_ID
from pipeline.runtime.sealed import DamagedError, seal, unseal
from pipeline.store import Store

Files = dict[str, dict[str, Any]]  # path: {sha256, size}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    model: str
    target: str
    precision: Precision
    backend: BackendName
    status: Status  # when it was published; a later proof is under validations/
    run_id: str
    files: Files
    source: dict[str, Any]  # digest, files, commit
    versions: dict[str, str | None]
    hardware: dict[str, Any]  # the target's gpu and compute_capability
    built_for: dict[str, Any]  # what decides whether a machine can load the artifact
    signature: dict[str, Any]  # inputs and optimization profiles
    passes: dict[str, int]
    tolerance: dict[str, Any]
    metrics: dict[str, Any]
    validation_data: str | None
    validated_on: str | None
    latency_ms: float | None
    quantized_share: float | None
    calibration_samples: int | None

    @property
    def variant(self) -> Variant:
        return Variant(self.model, self.target, self.precision)

    def to_bytes(self) -> bytes:
        return seal(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes, uri: str) -> "Manifest":
        content = unseal(data, uri)
        return cls(**{field.name: content[field.name] for field in fields(cls)})


def release_id(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()


def read_manifest(store: Store, folder: str) -> Manifest:
    path = f"{folder}/{MANIFEST_FILE}".lstrip("/")
    return Manifest.from_bytes(store.read(path), store.uri(path))


def read_manifests(store: Store, variant: Variant) -> dict[str, Manifest]:
    """Those that can be read, by release."""
    found = {}
    for name in filter(RELEASE_ID.fullmatch, store.folders(variant.folder)):
        with suppress(NotFoundError, DamagedError):
            found[name] = read_manifest(store, f"{variant.folder}/{name}")
    return found
