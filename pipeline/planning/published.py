"""What a model has published so far, from one listing and what the last run remembered."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import NotFoundError
from pipeline.planning.history import History
from pipeline.releases.current import Current, current_path, read_current, validation_path
from pipeline.releases.manifest import read_manifest
from pipeline.releases.sealed import DamagedError, unseal
from pipeline.stages.publish import MANIFEST_FILE
from pipeline.store import Store
from pipeline.validation.verdict import headline
from pipeline.variants import Variant


@dataclass(frozen=True)
class Standing:
    """A variant's current release, which has all its files."""

    current: Current
    files: dict[str, dict[str, Any]]
    built_for: dict[str, Any]
    source_digest: str
    figures: dict[str, Any]  # its columns of a report row


def read_standings(store: Store, variants: list[Variant], history: History) -> dict[Variant, Standing]:
    entries = {entry.path: entry for entry in store.list(f"models/{variants[0].model}/")}
    remembered, history.releases = history.releases, {}
    standings = {}
    for variant in variants:
        pointer = entries.get(current_path(variant))
        known = remembered.get(variant.folder)
        if pointer and (known is None or known["version"] != pointer.version):
            known = _read(store, variant, pointer.version)
        if not pointer or not known:
            continue
        history.releases[variant.folder] = known
        current = Current(**{**known["current"], "previous": ()})
        folder, files = f"{variant.folder}/{current.release}", known["release"]["files"]
        sizes = {path: getattr(entries.get(f"{folder}/{path}"), "size", None) for path in files}
        if f"{folder}/{MANIFEST_FILE}" in entries and all(
            sizes[path] == files[path]["size"] for path in files
        ):
            standings[variant] = Standing(current, **known["release"])
    return standings


def _read(store: Store, variant: Variant, version: str) -> dict[str, Any] | None:
    try:
        current = read_current(store, variant, strict=False)
        if current is None:
            return None
        manifest = read_manifest(store, f"{variant.folder}/{current.release}")
        measured = vars(manifest)
        if current.status != manifest.status:  # it was validated after it was published
            path = validation_path(variant, current.release)
            measured = measured | unseal(store.read(path), store.uri(path))
    except (DamagedError, NotFoundError):
        return None
    columns = ("validated_on", "latency_ms", "quantized_share", "calibration_samples", "validation_data")
    release = {
        "files": manifest.files,
        "built_for": manifest.built_for,
        "source_digest": manifest.source["digest"],
        "figures": {**headline(measured["metrics"]), **{name: measured[name] for name in columns}},
    }
    return {"version": version, "current": {**vars(current), "previous": []}, "release": release}
