"""What a model has published so far, from one listing and what the last run remembered."""

import json
import tempfile
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from pipeline.convert.release.inputs import inputs_digest
from pipeline.convert.release.withdrawals import (
    Withdrawal,
    merged,
    read_withdrawals,
    record,
    unrecorded,
    withdrawals_path,
)
from pipeline.core.errors import FleetError, NotFoundError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.variants import BackendName, Variant
from pipeline.reports.run_files import read_run, recorded_runs
from pipeline.runtime.current import Current, current_path, validation_path
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.judging.verdict import headline
from pipeline.runtime.manifest import Files, Manifest, read_manifest
from pipeline.runtime.sealed import DamagedError, unseal
from pipeline.scheduler.history import History
from pipeline.store import Entry, Store
from pipeline.store.artifact import Artifact, Blob, digest_of

_FIGURES = ("validated_on", "latency_ms", "quantized_share", "calibration_samples", "validation_data")
_FORM = 3  # of what is remembered
_WITHDRAWALS = "withdrawals"


@dataclass(frozen=True)
class Standing:
    """A variant's current release."""

    current: Current
    pointer_is_whole: bool
    uri: str
    files: Files
    backend: BackendName
    built_for: dict[str, Any]
    source_digest: str
    signature: dict[str, Any]
    metrics: dict[str, Any]
    facts: dict[str, Any]  # its other columns of a report row
    shows_args: bool  # in its manifest
    shows_samples: bool  # in its golden cases, and not by the user's choice
    is_whole: bool = True  # whether it has all its files

    @property
    def figures(self) -> dict[str, Any]:
        return {**vars(headline(msgspec.convert(self.metrics, Metrics))), **self.facts}

    def artifact(self, prefix: str) -> Artifact:
        """Its files whose names start so, for a stage to read from the release itself."""
        named = {path: file for path, file in self.files.items() if path.startswith(prefix)}
        return Artifact({path: Blob(**file, origin=f"{self.uri}/{path}") for path, file in named.items()})


@dataclass(frozen=True)
class Published:
    standings: dict[Variant, Standing]
    withdrawals: list[Withdrawal]  # those in force


def read_published(store: Store, variants: list[Variant], history: History, *, may_write: bool) -> Published:
    model = variants[0].model
    entries = {entry.path: entry for entry in store.list(f"models/{model}/")}
    remembered, history.releases = history.releases, {}
    standings, pointers = {}, {}
    for variant in variants:
        pointer, known = entries.get(current_path(variant)), remembered.get(variant.folder)
        if pointer and (known is None or (known["pointer"], known.get("form")) != (pointer.version, _FORM)):
            known = _read(store, variant, pointer.version, entries)
        if not pointer or not known:
            continue
        current = pointers[variant] = Current(
            **{**known["current"], "previous": tuple(known["current"]["previous"])}
        )
        if not known["release"]:
            continue
        folder = f"{variant.folder}/{current.release}"
        standing = Standing(current, uri=store.uri(folder), **known["release"])
        listed = {path: entries.get(f"{folder}/{path}") for path in (*standing.files, MANIFEST_FILE)}
        versions = digest_of({path: entry and entry.version for path, entry in listed.items()})
        was_written_to = known.get("versions", versions) != versions
        if _has_its_files(standing, listed) and (not was_written_to or _is_intact(store, folder)):
            standings[variant], known = standing, {**known, "versions": versions}
        else:
            standings[variant] = replace(standing, is_whole=False)
        history.releases[variant.folder] = known

    listed_record = entries.get(withdrawals_path(model))
    if not listed_record and not any(pointer.rolled_back for pointer in pointers.values()):
        return Published(standings, [])
    seen = digest_of([listed_record and listed_record.version, [p.run_id for p in pointers.values()]])
    known = remembered.get(_WITHDRAWALS)
    if known is None or known["seen"] != seen:
        found = _withdrawals(store, model, pointers, may_write=may_write)
        known = {"seen": seen, "entries": [vars(entry) for entry in found]}
    history.releases[_WITHDRAWALS] = known
    return Published(standings, [Withdrawal(**entry) for entry in known["entries"]])


def _withdrawals(
    store: Store, model: str, pointers: dict[Variant, Current], *, may_write: bool
) -> list[Withdrawal]:
    """Those in force. What was inferred is recorded, since pointers move on and `gc` removes reports."""
    recorded = read_withdrawals(store, model)
    entries = [
        entry
        if entry.checkpoint or entry.source
        else replace(entry, source=_reported_source(store, model, entry))
        for entry in merged(recorded, unrecorded(store, pointers, recorded))
        if not entry.reinstated
    ]
    if may_write:
        record(store, model, [entry for entry in entries if entry not in recorded])
    return entries


def _reported_source(store: Store, model: str, entry: Withdrawal) -> str:
    for run_id in recorded_runs(store):
        with suppress(FleetError):
            for row in read_run(store, run_id, with_stages=False, with_layers=False).variants:
                if row.model == model and inputs_digest(row.inputs) == entry.inputs:
                    return row.inputs["source"]
    return ""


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


def _read(store: Store, variant: Variant, version: str, listed: Container[str]) -> dict[str, Any] | None:
    try:
        pointer = store.read(current_path(variant))
        current = Current.from_bytes(pointer, store.uri(current_path(variant)), strict=False)
    except (DamagedError, NotFoundError):
        return None
    previous = list(current.previous) if current.rolled_back else []
    known = {"form": _FORM, "pointer": version, "current": {**vars(current), "previous": previous}}
    try:
        manifest = read_manifest(store, f"{variant.folder}/{current.release}")
        measured = vars(manifest)
        path = validation_path(variant, current.release)
        if path in listed or current.status != manifest.status:  # it was validated after it was published
            measured = measured | unseal(store.read(path), store.uri(path))
    except (DamagedError, NotFoundError):
        return {**known, "release": None}
    release = {
        "pointer_is_whole": current.to_bytes() == pointer,
        **{name: measured[name] for name in ("files", "backend", "built_for", "signature", "metrics")},
        "source_digest": manifest.source["digest"],
        "facts": {name: measured[name] for name in _FIGURES},
        "shows_args": bool((manifest.tolerance.get("metric") or {}).get("args")),
        "shows_samples": _shows_samples(store, f"{variant.folder}/{current.release}", manifest),
    }
    return {**known, "release": release}


def has_signal(metrics: dict[str, Any]) -> bool:
    return any("signal_error" in figures for figures in metrics["outputs"].values())


def _shows_samples(store: Store, folder: str, manifest: Manifest) -> bool:
    """Only releases from before the signal was measured hold them by default."""
    if has_signal(manifest.metrics) or manifest.validation_data == "random":
        return False
    try:
        return "measured" not in json.loads(store.read(f"{folder}/golden/opt.json"))
    except (NotFoundError, ValueError):
        return False
