"""What the last run did for one model, in one record.

It answers all of an unchanged model's cache look-ups with one request, and tells a plan what has changed.
"""

from typing import Any, TypeVar

import msgspec

from pipeline.scheduler.cache import HISTORIES, Cache
from pipeline.scheduler.results import StageRecord

T = TypeVar("T")
_SHORT_DIGEST = 12


class PastStage(msgspec.Struct, frozen=True):
    key: str
    parts: dict[str, str]
    record: StageRecord

    def changed_parts(self, parts: dict[str, str]) -> list[str]:
        return [name for name, part in parts.items() if self.parts.get(name) != part[:_SHORT_DIGEST]]


class _LastRun(msgspec.Struct, frozen=True):
    stages: dict[str, PastStage] = {}
    releases: Any = None


def typed(stored: object, kind: type[T]) -> T | None:
    """None for what another version wrote in another form, which only costs the work again."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError:
        return None


class History:
    def __init__(self, cache: Cache, model: str) -> None:
        self._cache = cache
        self._path = f"{HISTORIES}/{model}.json"
        self._stored = typed(cache.read_record(self._path), _LastRun) or _LastRun()
        self._stages = dict(self._stored.stages)
        self._by_key = {entry.key: entry.record for entry in self._stages.values()}
        self._seen: set[str] = set()
        self.releases = self._stored.releases  # JSON: whatever spares the next run from reading them

    def find(self, key: str) -> StageRecord | None:
        return self._by_key.get(key)

    def last_in(self, slot: str) -> PastStage | None:
        return self._stored.stages.get(slot)

    def remember(self, slot: str, key: str, parts: dict[str, str], record: StageRecord) -> None:
        short = {name: part[:_SHORT_DIGEST] for name, part in parts.items()}
        self._stages[slot] = PastStage(key, short, record)
        self._seen.add(slot)

    @property
    def has_changed(self) -> bool:
        """Stages that are no longer asked for are not worth a write of their own."""
        return _LastRun(self._stages, self.releases) != self._stored

    def save(self, *, complete: bool) -> None:
        """A `complete` pass forgets the stages that it did not ask for, so that `gc` can drop them."""
        kept = {slot: entry for slot, entry in self._stages.items() if slot in self._seen or not complete}
        self._cache.write_record(self._path, msgspec.to_builtins(_LastRun(kept, self.releases)))
