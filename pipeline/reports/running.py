"""`runs/<id>/running`: the mark of a run or promotion under way, so that `gc` keeps clear of its work."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from pipeline.core.errors import NotFoundError, StoreError, UsageError
from pipeline.reports.run_files import read_run, run_folder
from pipeline.runtime.run_ids import run_ids, time_in
from pipeline.store import Store

REFRESH_S = 60
_MARK = b"This run is under way, or its driver was killed. It started at "
_RUNS_LOOKED_AT = 20
_ABANDONED_AFTER_S = 10 * REFRESH_S


def marker_path(run_id: str) -> str:
    return f"runs/{run_id}/running"


@contextmanager
def first_use_of_the_output() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise UsageError(f"The output cannot be written. {error.cause}", error.remedy) from error


@contextmanager
def kept_marked(store: Store, run_id: str) -> Iterator[None]:
    def keep_marked() -> None:
        while not is_over.wait(REFRESH_S):
            with suppress(StoreError):
                store.write(marker_path(run_id), mark)

    with first_use_of_the_output():
        mark = _MARK + b"%d\n" % store.now()
        store.write(marker_path(run_id), mark)
    is_over = threading.Event()
    threading.Thread(target=keep_marked, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        with suppress(StoreError):
            store.delete([marker_path(run_id)])


def under_way(store: Store, among: Iterable[str]) -> set[str]:
    oldest = store.now() - _ABANDONED_AFTER_S
    return {name for name in among if (mark := store.stat(marker_path(name))) and mark.modified > oldest}


def overlaps_an_earlier_run(store: Store, run_id: str) -> bool:
    earlier = [name for name in run_ids(store) if name < run_id][-_RUNS_LOOKED_AT:]
    return bool(earlier and under_way(store, earlier))


def started_at(store: Store, run_id: str) -> float:
    """By the store's clock, to the second below. The time in an id may be ahead of that clock."""
    times = [time_in(run_id).timestamp()]
    with suppress(NotFoundError, ValueError):
        times.append(float(store.read(marker_path(run_id)).removeprefix(_MARK)))
    with suppress(UsageError):  # it has no report
        if facts := store.stat(f"{run_folder(run_id)}/run.json"):
            times.append(facts.modified - read_run(store, run_id, tables=()).wall_s)
    return math.floor(min(times))
