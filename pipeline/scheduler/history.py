"""What the last run did for one model, in one record.

It answers all of an unchanged model's cache look-ups with one request, and tells a plan what has changed.
"""

from typing import Any

from pipeline.scheduler.cache import HISTORIES, Cache

Record = dict[str, Any]  # a stage's `result` and `wall_s`
_SHORT_DIGEST = 12


class History:
    def __init__(self, cache: Cache, model: str) -> None:
        self._cache = cache
        self._path = f"{HISTORIES}/{model}.json"
        self._stored = cache.read_record(self._path) or {"stages": {}, "releases": {}}
        self._stages: dict[str, dict[str, Any]] = dict(self._stored["stages"])
        self._by_key = {entry["key"]: entry["record"] for entry in self._stages.values()}
        self._seen: set[str] = set()
        self.releases: dict[str, Any] = dict(self._stored["releases"])

    def find(self, key: str) -> Record | None:
        return self._by_key.get(key)

    def why(self, slot: str, parts: dict[str, str]) -> str:
        """Why the stage in this slot has to run."""
        before = self._stored["stages"].get(slot)
        if before is None:
            return "new"
        changed = [
            name for name, digest in parts.items() if before["parts"].get(name) != digest[:_SHORT_DIGEST]
        ]
        return f"{', '.join(changed)} changed" if changed else "its cached result is missing or corrupt"

    def remember(self, slot: str, key: str, parts: dict[str, str], record: Record) -> None:
        short = {name: digest[:_SHORT_DIGEST] for name, digest in parts.items()}
        self._stages[slot] = {"key": key, "parts": short, "record": record}
        self._seen.add(slot)

    def changed(self, *, complete: bool) -> bool:
        """A `complete` pass forgets the stages that it did not ask for, so that `gc` can drop them."""
        if complete:
            self._stages = {slot: entry for slot, entry in self._stages.items() if slot in self._seen}
        return self._value() != self._stored

    def save(self) -> None:
        self._cache.write_record(self._path, self._value())

    def _value(self) -> dict[str, Any]:
        return {"stages": self._stages, "releases": self.releases}
