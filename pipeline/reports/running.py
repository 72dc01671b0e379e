"""`runs/<id>/running`: the mark of a run that is under way, so that `gc` keeps clear of its work."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

from pipeline.core.errors import StoreError, UsageError
from pipeline.store import Store

RUN_ID = re.compile(r"\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{4}")
REFRESH_S = 60
_MARK = b"This run is under way, or its driver was killed.\n"
_RUNS_LOOKED_AT = 20
_ABANDONED_AFTER_S = 10 * REFRESH_S


def marker_path(run_id: str) -> str:
    return f"runs/{run_id}/running"


@asynccontextmanager
async def marked_as_running(store: Store, run_id: str) -> AsyncIterator[None]:
    async def keep_marked() -> None:
        while True:
            await asyncio.sleep(REFRESH_S)
            with suppress(StoreError):
                await asyncio.to_thread(store.write, marker_path(run_id), _MARK)

    try:
        store.write(marker_path(run_id), _MARK)
    except StoreError as error:
        raise UsageError(f"The output cannot be written. {error.cause}", error.remedy) from error
    marking = asyncio.create_task(keep_marked())
    try:
        yield
    finally:
        marking.cancel()
        with suppress(StoreError):
            store.delete([marker_path(run_id)])


def is_under_way(store: Store, run_id: str) -> bool:
    marker = store.stat(marker_path(run_id))
    return marker is not None and time.time() - marker.modified < _ABANDONED_AFTER_S


def run_ids(store: Store) -> list[str]:
    """Oldest first, without the folders that users made under `runs/`."""
    return list(filter(RUN_ID.fullmatch, store.folders("runs")))


def overlaps_an_earlier_run(store: Store, run_id: str) -> bool:
    earlier = [name for name in run_ids(store) if name < run_id][-_RUNS_LOOKED_AT:]
    return any(is_under_way(store, name) for name in earlier)


def started_at(run_id: str) -> float:
    """To the second below, in seconds since the epoch."""
    return datetime.strptime(run_id[:15], "%Y%m%dT%H%M%S").replace(tzinfo=UTC).timestamp()
