"""Removing old releases, old runs and the cache that nothing refers to."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pipeline.conversion.release.withdrawals import read_withdrawals, unrecorded
from pipeline.core.errors import UsageError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.variants import Variant
from pipeline.operations import own_files
from pipeline.operations.own_files import Files
from pipeline.reports.past_runs import PastRuns
from pipeline.reports.running import started_at, under_way
from pipeline.runtime.current import RELEASE_ID, Current, read_current, read_pointers, validation_path
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.run_ids import run_ids
from pipeline.runtime.sealed import DamagedError
from pipeline.scheduler.cache import BLOBS, Cache
from pipeline.scheduler.history import paths_in_use
from pipeline.store import Buckets, Entry

_TIMINGS_KEPT_S = 90 * 24 * 3600  # each build writes them anew, so older ones are out of use


@dataclass
class Garbage:
    releases: dict[str, list[Entry]] = field(default_factory=dict)  # by folder
    runs: dict[str, list[Entry]] = field(default_factory=dict)
    cache: list[Entry] = field(default_factory=list)
    unfinished_writes: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        groups = [*self.releases.values(), *self.runs.values(), self.cache, self.unfinished_writes]
        return [entry for entries in groups for entry in entries]


def collect(output: str, keep: int, *, dry_run: bool = False, buckets: Buckets | None = None) -> Garbage:
    """Keeps each variant's current release among its newest `keep`, and the newest `keep` runs."""
    if keep < 1:
        raise UsageError(f"--keep {keep} would keep nothing", "Give 1 or more: 1 keeps only what is current.")
    return _Collection(Cache(output, buckets), keep, dry_run).carry_out()


class _Collection:
    def __init__(self, cache: Cache, keep: int, dry_run: bool) -> None:
        self.cache, self.store, self.keep, self.dry_run = cache, cache.store, keep, dry_run
        self.garbage = Garbage()
        self.needs_every_run = False
        # One that `promote` filled has releases and no runs.
        if not run_ids(self.store) and not any(
            read_pointers(self.store, m) for m in self.store.folders("models")
        ):
            raise UsageError(
                f"{self.store.uri()} has no runs", "Give the `output:` of a zoo that has been run."
            )
        # In this order: whatever is listed here was written by a run that is either marked below or over.
        self.listed = [entry for top in ("models", "cache", "runs") for entry in self._unlinked(top)]
        self.past = PastRuns(self.store)
        self.live = under_way(self.store, self.past.ids)
        self.live_since = min((started_at(self.store, run_id) for run_id in self.live), default=math.inf)

    def carry_out(self) -> Garbage:
        garbage, in_use_since = self.garbage, self._in_use_since()
        idle = [entry for entry in self.listed if entry.modified < in_use_since]
        written = [entry for entry in self.listed if not own_files.is_unfinished_write(entry)]
        for folder, files in _by_folder(written, depth=4).items():
            if own_files.VARIANT_FOLDER.fullmatch(folder):
                self._collect_releases(Variant._make(folder.split("/")[1:]), files)
        if not self.needs_every_run:
            self._collect_runs(_by_folder(written, depth=2))
        # A run that needs a blob which this removes makes it again, so a race here costs only time.
        referenced = set(paths_in_use(self.cache))
        unused = [entry for entry in idle if own_files.is_cache_entry(entry) and entry.path not in referenced]
        cutoff = time.time() - _TIMINGS_KEPT_S
        unused += [entry for entry in idle if own_files.is_timing_cache(entry) and entry.modified < cutoff]
        garbage.cache = sorted(unused, key=lambda entry: entry.path.startswith(BLOBS))  # after their records
        garbage.unfinished_writes = list(filter(own_files.is_unfinished_write, idle))
        self._delete(garbage.cache + garbage.unfinished_writes)
        return garbage

    def _unlinked(self, top: str) -> Iterator[Entry]:
        if self.store.is_linked(top):
            self.garbage.notes.append(f"kept {top}: it is a link")
            return
        for entry in self.store.scan(top):
            if self.store.is_linked(entry.path):
                self.garbage.notes.append(f"kept {entry.path}: it is a link")
            else:
                yield entry

    def _in_use_since(self) -> float:
        """The next run goes on from what unfinished ones made, which no model's record names yet."""
        last_full = max((run.id for run in self.past.reported if run.is_full), default="")
        finished = {run.id for run in self.past.reported if not run.interrupted}
        unfinished = {run_id for run_id in self.past.ids if run_id > last_full} - finished
        return min((started_at(self.store, run_id) for run_id in self.live | unfinished), default=math.inf)

    def _collect_runs(self, folders: dict[str, Files]) -> None:
        oldest_kept = min((run.id for run in self.past.reported[-self.keep :]), default="")
        needed = self.live | {run.id for run in self.past.standing}
        for run_id in self.past.ids:
            folder = f"runs/{run_id}"
            if run_id < oldest_kept and run_id not in needed and folder in folders:
                own = own_files.of_run(self.store, run_id, folders[folder])
                self._remove(folder, folders[folder], own, self.garbage.runs)

    def _collect_releases(self, variant: Variant, files: Files) -> None:
        store, folders = self.store, _by_folder(files.values(), depth=5)
        releases = {
            _id(folder): held for folder, held in folders.items() if RELEASE_ID.fullmatch(_id(folder))
        }
        if not releases:
            return
        try:
            current = read_current(store, variant, even_retired=True)
            is_evidence = current and self._tells_of_a_rollback(variant, current)
        except DamagedError as error:
            self.garbage.notes.append(f"{error.cause}, so every release of {variant} is kept")
            return
        if is_evidence:
            self.garbage.notes.append(f"kept every release of {variant} until a run records its rollback")
            return
        manifests = {
            name: manifest
            for name, held in releases.items()
            if MANIFEST_FILE in held
            and (manifest := own_files.own_manifest(store, f"{variant.folder}/{name}"))
        }
        for name in sorted(releases.keys() - self._kept_releases(current, manifests, releases)):
            folder, held = f"{variant.folder}/{name}", releases[name]
            if name in manifests:
                own = own_files.of_release(store, held, manifests[name])
                proof = files.get(validation_path(variant, name).removeprefix(f"{variant.folder}/"))
                own[:0] = [proof] if proof and own_files.is_validation(store, proof) else []
            elif MANIFEST_FILE in held:
                self.garbage.notes.append(f"kept {folder}: its manifest is damaged, or was copied there")
                continue
            else:
                own = [] if self.live else own_files.of_half_written_release(store, held, manifests.values())
            if read_current(store, variant, even_retired=True) != current:
                return  # a rollback may have chosen this very release
            self._remove(folder, held, own, self.garbage.releases)

    def _tells_of_a_rollback(self, variant: Variant, current: Current) -> bool:
        """Whether only old manifests, or failing those old reports, can say what was withdrawn."""
        recorded = read_withdrawals(self.store, variant.model) if current.rolled_back else []
        entries = unrecorded(self.store, {variant: current}, recorded)
        if not all(entry.checkpoint for entry in entries):
            self.garbage.notes.append(f"kept every run until a run records the rollback of {variant}")
            self.needs_every_run = True
        return bool(entries)

    def _kept_releases(
        self, current: Current | None, manifests: dict[str, Manifest], releases: dict[str, Files]
    ) -> set[str]:
        served = [current.release, *current.previous] if current else []
        whole = [name for name in manifests if manifests[name].files.keys() <= releases[name].keys()]
        whole.sort(key=lambda name: manifests[name].run_id, reverse=True)
        whole.sort(key=lambda name: served.index(name) if name in served else len(served))
        may_be_promoted = [  # one that is being copied from another output has that output's run id
            name
            for name, manifest in manifests.items()
            if manifest.run_id in self.live or releases[name][MANIFEST_FILE].modified >= self.live_since
        ]
        return {*served[:1], *whole[: self.keep], *may_be_promoted}

    def _remove(self, folder: str, files: Files, own: list[Entry], removed: dict[str, list[Entry]]) -> None:
        if own:
            removed[folder] = own
            strangers = sorted(set(files.values()) - set(own))
            self.garbage.notes += [
                f"kept {entry.path}: convert-fleet did not write it" for entry in strangers
            ]
            for group in (own[:1], own[1:-1], own[1:][-1:]):  # a bucket deletes a group in any order
                self._delete(group)

    def _delete(self, entries: list[Entry]) -> None:
        if not self.dry_run:
            self.store.delete(entry.path for entry in entries)


def _by_folder(entries: Iterable[Entry], depth: int) -> dict[str, Files]:
    folders: dict[str, Files] = defaultdict(dict)
    for entry in entries:
        parts = entry.path.split("/", depth)
        if len(parts) > depth:
            folders["/".join(parts[:depth])][parts[depth]] = entry
    return folders


def _id(folder: str) -> str:
    return folder.rpartition("/")[2]
