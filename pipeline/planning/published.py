"""What a model has published so far, from one listing and what the last run remembered."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import NotFoundError
from pipeline.planning.history import History
from pipeline.releases.current import Current, current_path, validation_path
from pipeline.releases.manifest import read_manifest
from pipeline.releases.sealed import DamagedError, unseal
from pipeline.stages.publish import MANIFEST_FILE
from pipeline.store import Entry, Store
from pipeline.store.artifact import digest_of
from pipeline.validation.verdict import headline
from pipeline.variants import Variant

Files = dict[str, dict[str, Any]]  # as in a manifest
_FIGURES = ("validated_on", "latency_ms", "quantized_share", "calibration_samples", "validation_data")


@dataclass(frozen=True)
class Standing:
    """A variant's current release, which has all its files."""

    current: Current
    pointer_is_whole: bool
    files: Files
    built_for: dict[str, Any]
    source_digest: str
    figures: dict[str, Any]  # its columns of a report row
    withdrawn: Files  # of the release that a rollback took out of service


def read_standings(store: Store, variants: list[Variant], history: History) -> dict[Variant, Standing]:
    entries = {entry.path: entry for entry in store.list(f"models/{variants[0].model}/")}
    remembered, history.releases = history.releases, {}
    standings = {}
    for variant in variants:
        pointer, known = entries.get(current_path(variant)), remembered.get(variant.folder)
        if pointer and (known is None or known["pointer"] != pointer.version):
            known = _read(store, variant, pointer.version)
        if not pointer or not known:
            continue
        standing = Standing(Current(**{**known["current"], "previous": ()}), **known["release"])
        folder = f"{variant.folder}/{standing.current.release}"
        listed = {path: entries.get(f"{folder}/{path}") for path in (*standing.files, MANIFEST_FILE)}
        versions = digest_of({path: entry and entry.version for path, entry in listed.items()})
        was_written_to = known.get("versions", versions) != versions
        if _has_its_files(standing, listed) and (not was_written_to or _is_intact(store, folder)):
            standings[variant], known = standing, {**known, "versions": versions}
        history.releases[variant.folder] = known
    return standings


def _has_its_files(standing: Standing, listed: dict[str, Entry | None]) -> bool:
    sizes = {path: entry.size for path, entry in listed.items() if entry}
    return MANIFEST_FILE in sizes and all(sizes.get(p) == file["size"] for p, file in standing.files.items())


def _is_intact(store: Store, folder: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            files, copy = read_manifest(store, folder).files, Path(scratch, "file")
            return all(store.download(f"{folder}/{p}", copy) == file["sha256"] for p, file in files.items())
        except (DamagedError, NotFoundError):
            return False


def _read(store: Store, variant: Variant, version: str) -> dict[str, Any] | None:
    try:
        pointer = store.read(current_path(variant))
        current = Current.from_bytes(pointer, store.uri(current_path(variant)), strict=False)
        manifest = read_manifest(store, f"{variant.folder}/{current.release}")
        measured = vars(manifest)
        if current.status != manifest.status:  # it was validated after it was published
            path = validation_path(variant, current.release)
            measured = measured | unseal(store.read(path), store.uri(path))
    except (DamagedError, NotFoundError):
        return None
    release = {
        "pointer_is_whole": current.to_bytes() == pointer,
        "files": manifest.files,
        "built_for": manifest.built_for,
        "source_digest": manifest.source["digest"],
        "figures": {**headline(measured["metrics"]), **{name: measured[name] for name in _FIGURES}},
        "withdrawn": _withdrawn(store, variant, current),
    }
    return {"pointer": version, "current": {**vars(current), "previous": []}, "release": release}


def _withdrawn(store: Store, variant: Variant, current: Current) -> Files:
    if not (current.rolled_back and current.previous):
        return {}
    try:
        return read_manifest(store, f"{variant.folder}/{current.previous[0]}").files
    except (DamagedError, NotFoundError):
        return {}
