"""Reading what a model has published so far, from one listing and what the last run remembered."""

import json
import tempfile
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from pipeline.conversion.release.inputs import inputs_digest
from pipeline.conversion.release.standing import Published, Standing
from pipeline.conversion.release.withdrawals import (
    Withdrawal,
    is_withdrawn,
    merged,
    read_withdrawals,
    record,
    unrecorded,
    withdrawals_path,
)
from pipeline.core.errors import FleetError, NotFoundError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.variants import Variant
from pipeline.reports.run_files import read_run, recorded_runs
from pipeline.runtime.current import Current, RetiredError, current_path, validation_path
from pipeline.runtime.manifest import Manifest, as_proven, read_manifest
from pipeline.runtime.recommendation import Recommendation, read_recommendation, recommendation_path
from pipeline.runtime.retirement import is_retired, retirement_path
from pipeline.runtime.sealed import DamagedError
from pipeline.scheduler.cache import typed
from pipeline.scheduler.history import History
from pipeline.store import Entry, Store
from pipeline.store.artifact import digest_of


@dataclass(frozen=True)
class _Pointer:
    """What was read through one version of a `current.json`."""

    version: str
    current: Current
    standing: Standing | None  # None if its manifest cannot be read
    file_versions: str | None = None  # a digest of their change markers, when they were last found whole


@dataclass(frozen=True)
class _Remembered:
    """What spares the next run from reading the files whose versions have not changed."""

    pointers: dict[str, _Pointer] = field(default_factory=dict)  # by variant's folder
    recommendations: dict[str, tuple[str, Recommendation]] = field(default_factory=dict)  # with its version


@dataclass(frozen=True)
class InService:
    published: Published  # with the recommended variants, even those that the zoo does not list
    recommendations: dict[str, Recommendation]  # by target
    withdrawn: set[Variant]  # those whose current release is of a withdrawn checkpoint


def read_in_service(store: Store, variants: list[Variant], history: History, *, may_write: bool) -> InService:
    """Raises RetiredError if the model is retired."""
    model = variants[0].model
    entries = {entry.path: entry for entry in store.list(f"models/{model}/")}
    if retirement_path(model) in entries and is_retired(store, model):
        raise RetiredError(f"{model} is retired")
    before, now = typed(history.releases, _Remembered) or _Remembered(), _Remembered()
    for target in dict.fromkeys(variant.target for variant in variants):
        if listed := entries.get(recommendation_path(model, target)):
            version, found = before.recommendations.get(target, ("", None))
            if found := found if version == listed.version else _recommendation(store, model, target):
                now.recommendations[target] = listed.version, found
    recommendations = {target: found for target, (_, found) in now.recommendations.items()}
    recommended = [Variant(model, target, found.precision) for target, found in recommendations.items()]
    standings, pointers = {}, {}
    for variant in dict.fromkeys(variants + recommended):
        listed, known = entries.get(current_path(variant)), before.pointers.get(variant.folder)
        if listed and (known is None or known.version != listed.version):
            known = _read(store, variant, listed.version, entries)
        if not listed or not known:
            continue
        pointers[variant] = known.current
        if known.standing:
            folder = f"{variant.folder}/{known.current.release}"
            versions = _versions_if_whole(
                store, folder, known.standing.manifest, known.file_versions, entries
            )
            standings[variant] = replace(known.standing, uri=store.uri(folder), is_whole=versions is not None)
            now.pointers[variant.folder] = replace(known, file_versions=versions or known.file_versions)
    if now != before:
        history.releases = msgspec.to_builtins(now)
    had_a_rollback = withdrawals_path(model) in entries or any(each.rolled_back for each in pointers.values())
    withdrawals = _withdrawals(store, model, pointers, may_write) if had_a_rollback else []
    return InService(
        Published(standings, [entry for entry in withdrawals if not entry.reinstated]),
        recommendations,
        {each for each, held in standings.items() if is_withdrawn(held.current, held.manifest, withdrawals)},
    )


def _recommendation(store: Store, model: str, target: str) -> Recommendation | None:
    with suppress(DamagedError):  # this run writes it again
        return read_recommendation(store, model, target)
    return None


def _withdrawals(
    store: Store, model: str, pointers: dict[Variant, Current], may_write: bool
) -> list[Withdrawal]:
    """What was inferred is recorded, since pointers move on and `gc` removes reports."""
    recorded = read_withdrawals(store, model)
    entries = [
        entry
        if entry.checkpoint or entry.source or entry.reinstated
        else replace(entry, source=_reported_source(store, model, entry))
        for entry in merged(recorded, unrecorded(store, pointers, recorded))
    ]
    if may_write:
        record(store, model, [entry for entry in entries if entry not in recorded])
    return entries


def _reported_source(store: Store, model: str, entry: Withdrawal) -> str:
    for run_id in recorded_runs(store):
        with suppress(FleetError):
            for row in read_run(store, run_id, tables=["variants"]).variants:
                if row.model == model and inputs_digest(row.inputs) == entry.inputs:
                    return row.inputs["source"]
    return ""


def _versions_if_whole(
    store: Store, folder: str, manifest: Manifest, known: str | None, entries: Mapping[str, Entry]
) -> str | None:
    """The files are read only if one of them has been written to since they were `known`."""
    listed = {
        path: entry for path in (*manifest.files, MANIFEST_FILE) if (entry := entries.get(f"{folder}/{path}"))
    }
    if len(listed) <= len(manifest.files) or any(listed[p].size != f.size for p, f in manifest.files.items()):
        return None
    versions = digest_of({path: entry.version for path, entry in listed.items()})
    return versions if known in (None, versions) or _is_intact(store, folder) else None


def _is_intact(store: Store, folder: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            files, copy = read_manifest(store, folder).files, Path(scratch, "file")
            return all(store.download(f"{folder}/{p}", copy) == file.sha256 for p, file in files.items())
        except (DamagedError, NotFoundError):
            return False


def _read(store: Store, variant: Variant, version: str, listed: Container[str]) -> _Pointer | None:
    try:
        text = store.read(current_path(variant))
        current = Current.from_bytes(text, store.uri(current_path(variant)), strict=False)
    except (DamagedError, NotFoundError):
        return None
    folder, is_whole = f"{variant.folder}/{current.release}", current.to_bytes() == text
    current = current if current.rolled_back else replace(current, previous=())  # not worth remembering
    try:
        manifest = read_manifest(store, folder)
        shows_samples = _shows_samples(store, folder, manifest)
        if validation_path(variant, current.release) in listed or current.status != manifest.status:
            manifest = as_proven(store, current.release, manifest)
    except (DamagedError, NotFoundError):
        return _Pointer(version, current, None)
    standing = Standing(current, manifest, pointer_is_whole=is_whole, shows_samples=shows_samples)
    return _Pointer(version, current, standing)


def _shows_samples(store: Store, folder: str, manifest: Manifest) -> bool:
    """Only releases from before the signal was measured hold them by default."""
    if (
        any(graph.metrics.has_signal for graph in manifest.graphs.values())
        or manifest.validation_data == "random"
    ):
        return False
    try:
        return "measured" not in json.loads(store.read(f"{folder}/golden/opt.json"))
    except (NotFoundError, ValueError):
        return False
