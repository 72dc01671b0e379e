"""What the last run did for one model, in one record.

It answers all of an unchanged model's cache look-ups with one request, and tells a plan what has changed.
A long record is only named here, since any number of models may share it.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from pipeline.scheduler.cache import HISTORIES, Cache, blob_path, result_path
from pipeline.scheduler.results import LongRecord, StageRecord


class PastStage(msgspec.Struct, frozen=True):
    key: str
    parts: dict[str, str]
    record: StageRecord | None = None
    long: LongRecord | None = None  # in place of `record`

    @property
    def digest(self) -> str | None:
        found = self.record.artifact if self.record else self.long
        return found.digest if found else None


class _LastRun(msgspec.Struct, frozen=True):
    stages: dict[str, PastStage] = {}
    releases: Any = None


class History:
    def __init__(self, cache: Cache, model: str) -> None:
        self._cache = cache
        self._path = f"{HISTORIES}/{model}.json"
        self._stored = cache.read_record(self._path, _LastRun) or _LastRun()
        self._by_key = {entry.key: entry.record or entry.long for entry in self._stored.stages.values()}
        self._asked_for: dict[str, PastStage] = {}
        self.releases = self._stored.releases  # JSON: whatever spares the next run from reading them

    def find(self, key: str) -> StageRecord | LongRecord | None:
        return self._by_key.get(key)

    def last_in(self, slot: str) -> PastStage | None:
        return self._stored.stages.get(slot)

    def remember(self, slot: str, stage: PastStage) -> None:
        self._asked_for[slot] = stage

    def save(self, *, complete: bool) -> None:
        """A `complete` pass forgets the stages that it did not ask for, so that `gc` can drop them."""
        stages = self._stored.stages | self._asked_for
        if _LastRun(stages, self.releases) != self._stored:  # forgetting alone is not worth a write
            kept = self._asked_for if complete else stages
            self._cache.write_record(self._path, _LastRun(kept, self.releases))


def paths_in_use(cache: Cache) -> Iterator[str]:
    """The records and blobs that some model's history names."""
    long_ones = set()
    for entry in cache.store.scan(HISTORIES):
        if entry.path.endswith(".json") and (history := cache.read_record(entry.path, _LastRun)):
            for stage in history.stages.values():
                yield result_path(stage.key)
                if stage.record:
                    yield from _blob_paths(stage.record)
                if stage.long:
                    long_ones.add(stage.long.key)
    for key in long_ones:
        yield result_path(key)
        if record := cache.read_record(result_path(key), StageRecord):
            yield from _blob_paths(record)


def _blob_paths(record: StageRecord) -> Iterator[str]:
    return (blob_path(blob.sha256) for blob in record.artifact.files.values())
