"""Removing old releases, old runs and the cache that nothing refers to."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from pipeline.errors import NotFoundError, UsageError
from pipeline.releases.current import RELEASE_ID, read_current, validation_path
from pipeline.releases.manifest import read_manifest
from pipeline.releases.running import RUN_ID, is_live_marker, started_at
from pipeline.releases.sealed import DamagedError
from pipeline.stages.publish import MANIFEST_FILE
from pipeline.store import Entry, Store
from pipeline.store.cache import BLOBS, HISTORIES, RESULTS, Cache, blob_path, result_path
from pipeline.store.folder import FolderStore
from pipeline.variants import Variant


@dataclass
class Garbage:
    releases: dict[str, list[Entry]] = field(default_factory=dict)  # by folder
    runs: dict[str, list[Entry]] = field(default_factory=dict)
    cache: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        folders = [*self.releases.values(), *self.runs.values()]
        return [*(entry for entries in folders for entry in entries), *self.cache]


def collect(output: str, keep: int, *, dry_run: bool = False) -> Garbage:
    """Keeps each variant's current release among its newest `keep`, and the newest `keep` runs."""
    if keep < 1:
        raise UsageError(f"--keep {keep} would keep nothing", "Give 1 or more: 1 keeps only what is current.")
    cache, now = Cache(output), time.time()
    store = cache.store
    # In this order: whatever is listed here was written by a run that is either marked below or over.
    published, cached = list(store.list("models")), [*store.list(RESULTS), *store.list(BLOBS)]
    runs = _by_folder(
        (entry for entry in store.list("runs") if RUN_ID.match(entry.path, len("runs/"))), depth=2
    )
    if not runs:
        raise UsageError(f"{store.uri()} has no runs", "Give the `output:` of a zoo that has been run.")
    live = {
        folder.removeprefix("runs/") for folder, entries in runs.items() if any(map(is_live_marker, entries))
    }
    # The next run goes on from what unfinished ones made, which no model's record names yet.
    in_use_since = min(map(started_at, live | _unfinished(store, runs)), default=now)

    garbage = Garbage(runs=_old_runs(runs, live, keep))
    garbage.cache = _unreferenced(cache, [entry for entry in cached if entry.modified < in_use_since])
    for folder, entries in _by_folder(published, depth=4).items():
        old = _old_releases(store, Variant(*folder.split("/")[1:]), entries, live, keep, garbage)  # type: ignore[arg-type]
        garbage.releases |= old
        if not dry_run:  # at once, while the pointer that was just read still holds
            _delete(store, old.values(), first=MANIFEST_FILE)
    if not dry_run:
        _delete(store, garbage.runs.values(), first="run.json")
        store.delete(entry.path for entry in garbage.cache)  # records come before their blobs
        if isinstance(store, FolderStore):
            store.delete(list(store.abandoned_writes(before=in_use_since)))
    return garbage


def _by_folder(entries: Iterable[Entry], depth: int) -> dict[str, list[Entry]]:
    folders = defaultdict(list)
    for entry in entries:
        parts = entry.path.split("/")
        if len(parts) > depth:
            folders["/".join(parts[:depth])].append(entry)
    return folders


def _has(folder: str, entries: list[Entry], name: str) -> bool:
    return any(entry.path == f"{folder}/{name}" for entry in entries)


def _unfinished(store: Store, runs: dict[str, list[Entry]]) -> set[str]:
    """The runs since the last that ended by itself."""

    def was_cut_short(folder: str) -> bool:
        try:
            return json.loads(store.read(f"{folder}/run.json"))["interrupted"]
        except (NotFoundError, ValueError, KeyError):
            return True

    return {_id(folder) for folder in takewhile(was_cut_short, sorted(runs, reverse=True))}


def _old_runs(runs: dict[str, list[Entry]], live: set[str], keep: int) -> dict[str, list[Entry]]:
    """Those before the newest `keep` that have a report."""
    kept = sorted(folder for folder, entries in runs.items() if _has(folder, entries, "run.json"))[-keep:]
    older = {folder: entries for folder, entries in runs.items() if kept and folder < kept[0]}
    return {folder: entries for folder, entries in older.items() if folder.removeprefix("runs/") not in live}


def _old_releases(
    store: Store, variant: Variant, entries: list[Entry], live: set[str], keep: int, garbage: Garbage
) -> dict[str, list[Entry]]:
    releases = {
        folder: files for folder, files in _by_folder(entries, 5).items() if RELEASE_ID.fullmatch(_id(folder))
    }
    whole = [folder for folder, files in releases.items() if _has(folder, files, MANIFEST_FILE)]
    try:
        current = read_current(store, variant)
    except DamagedError as error:
        garbage.notes.append(f"{error.cause}, so every release of {variant} is kept")
        return {}
    served = [current.release, *current.previous] if current else []
    whole.sort(key=lambda folder: -max(entry.modified for entry in releases[folder]))
    whole.sort(key=lambda folder: served.index(_id(folder)) if _id(folder) in served else len(served))
    kept = {*whole[:keep], *(f"{variant.folder}/{release}" for release in served[:1])}
    return {
        folder: files + [entry for entry in entries if entry.path == validation_path(variant, _id(folder))]
        for folder, files in releases.items()
        if folder not in kept and not _may_be_promoted(store, folder, live)
    }


def _id(folder: str) -> str:
    return folder.rpartition("/")[2]


def _may_be_promoted(store: Store, folder: str, live: set[str]) -> bool:
    try:
        return bool(live) and read_manifest(store, folder).run_id in live
    except (NotFoundError, DamagedError):  # it may be half written
        return True


def _unreferenced(cache: Cache, entries: list[Entry]) -> list[Entry]:
    """A run that needs a blob which this removes makes it again, so a race here costs only time."""
    referenced = set(_references(cache))
    return [entry for entry in entries if entry.path not in referenced]


def _references(cache: Cache) -> Iterator[str]:
    for entry in cache.store.list(HISTORIES):
        for stage in (cache.read_record(entry.path) or {}).get("stages", {}).values():
            yield result_path(stage["key"])
            yield from (blob_path(blob["sha256"]) for blob in stage["record"]["result"]["files"].values())


def _delete(store: Store, folders: Iterable[list[Entry]], first: str) -> None:
    """The file that vouches for a folder goes first."""
    paths = [entry.path for entries in folders for entry in entries]
    store.delete(path for path in paths if path.endswith(f"/{first}"))
    store.delete(path for path in paths if not path.endswith(f"/{first}"))
