"""What an output's reports say about its zoos: which runs still describe one, and what has left them all."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import PurePath

from pipeline.core.errors import UsageError
from pipeline.core.variants import Variant
from pipeline.reports.run_files import read_run, read_table
from pipeline.runtime.current import Current
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.retirement import read_retirement
from pipeline.runtime.run_ids import run_ids
from pipeline.runtime.sealed import DamagedError
from pipeline.store import Store
from pipeline.zoo.names import MATCH


@dataclass(frozen=True)
class PastRun:
    id: str
    zoo: str  # the main file's path; empty if the report does not say
    interrupted: bool
    is_full: bool  # it went through the whole zoo
    variants: frozenset[Variant]  # whatever their status
    faults: Mapping[Variant, str] = field(default_factory=dict)  # of the releases that no longer passed

    def lists(self, variant: Variant) -> bool:
        return variant in self.variants or any(
            variant[1:] == pattern[1:] and fnmatchcase(variant.model, pattern.model.replace(MATCH, "*"))
            for pattern in self._unexpanded
        )

    @cached_property
    def _unexpanded(self) -> list[Variant]:
        """A `*` source that could not be listed stands for every model that it might match."""
        return [variant for variant in self.variants if MATCH in variant.model]

    def has_the_zoo_of(self, earlier: "PastRun") -> bool:
        """The path alone cannot tell: a submitted job's zoo has a new one each time."""
        if (self.zoo and self.zoo == earlier.zoo) or self.variants >= earlier.variants:
            return True
        names = {PurePath(zoo).name for zoo in (self.zoo, earlier.zoo) if zoo}
        return len(names) < 2 and any(map(earlier.lists, self.variants))


class PastRuns:
    def __init__(self, store: Store) -> None:
        self._store, self.ids = store, run_ids(store)
        with ThreadPoolExecutor(8) as pool:
            self.reported = [run for run in pool.map(partial(read_past_run, store), self.ids) if run]

    @cached_property
    def standing(self) -> list[PastRun]:
        """Each zoo's last full run, and any run since that alone lists some variant. Newest first."""
        fresh = [run for run in self.reported if not self._is_outdated(run)]
        listed = {variant for run in fresh if run.is_full for variant in run.variants}
        standing = []
        for run in reversed(fresh):
            if run.is_full or not run.variants <= listed:
                standing.append(run)
                listed |= run.variants
        return standing

    def _is_outdated(self, run: PastRun) -> bool:
        full, accounts = [other for other in self.reported if other.is_full], [run]
        if not run.is_full:  # it may share no variant with the next full run, where the one before does
            accounts += [other for other in full if other.id < run.id and run.has_the_zoo_of(other)][-1:]
        return any(later.has_the_zoo_of(each) for later in full if later.id > run.id for each in accounts)

    def has_left(self, pointer: Current, manifest: Manifest) -> bool:
        """No run lists what is promoted or retired, so that proves nothing of either."""
        if pointer.promoted_from or pointer.retired or not self._is_unlisted(manifest):
            return False
        with suppress(DamagedError):
            if undone := read_retirement(self._store, manifest.variant.model):
                return any(run.is_full and run.id > undone.run_id for run in self.reported)
        return True

    def _is_unlisted(self, manifest: Manifest) -> bool:
        variant, published_by = manifest.variant, manifest.run_id
        if any(run.lists(variant) for run in self.standing):
            return False
        if published_by in self.ids:  # with no report, that run was killed or is under way, in any zoo
            return any(variant in run.variants for run in self.reported)
        return any(run.is_full and run.id > published_by for run in self.reported)

    def fault_of(self, variant: Variant, release: str) -> str | None:
        """Why the release no longer passes, if the last run that judged its variant said so."""
        judged = (run for run in reversed(self.reported) if variant in run.variants and not run.interrupted)
        fault = next((run.faults.get(variant, "") for run in judged), "")
        return fault if release[:12] in fault else None


def read_past_run(store: Store, run_id: str) -> PastRun | None:
    try:
        run, table = read_run(store, run_id, tables=()), read_table(store, run_id, "variants")
    except UsageError:  # it has no report, or a damaged one
        return None
    variants = list(map(Variant, *table.select(list(Variant._fields)).to_pydict().values()))
    errors = zip(variants, table["deployed_error"].to_pylist(), strict=True)
    faults = {variant: error for variant, error in errors if error}
    return PastRun(run_id, run.zoo, run.interrupted, run.is_full, frozenset(variants), faults)
