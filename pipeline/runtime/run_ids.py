"""The ids that put an output's runs and rollbacks in order. The store decides, and no driver's clock."""

import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from pipeline.store import Store

RUN_ID = re.compile(r"\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{4}")
_TIME = "%Y%m%dT%H%M%S.%f"


def run_ids(store: Store) -> list[str]:
    """Oldest first, without the folders that users made under `runs/`."""
    return list(filter(RUN_ID.fullmatch, store.folders("runs")))


def new_run_id(store: Store) -> str:
    return f"{_next_time(store)}-{1 + secrets.randbelow(0xFFFF):04x}"


def new_rollback_id(store: Store) -> str:
    """A rollback leaves no folder, so the next run may get the same time. It then has the higher ending."""
    return f"{_next_time(store)}-0000"


def is_later(store: Store, run_id: str, than: str) -> bool:
    """An id that the store has yet to give out is not: it was made from a clock that ran fast."""
    return run_id > than and not (RUN_ID.fullmatch(run_id) and run_id > f"{_next_time(store)}-ffff")


def time_in(run_id: str) -> datetime:
    return datetime.strptime(run_id.partition("Z")[0], _TIME).replace(tzinfo=UTC)


def _next_time(store: Store) -> str:
    """After every run's: a bucket tells whole seconds, and a stored run may be dated in the future."""
    moment = datetime.fromtimestamp(store.now(), UTC)
    for run_id in reversed(run_ids(store)):
        with suppress(ValueError, OverflowError):  # it only looks like a date
            moment = max(moment, time_in(run_id) + timedelta(milliseconds=1))
            break
    return moment.strftime(_TIME)[:-3] + "Z"
