"""Taking a model out of service, and back."""

from contextlib import suppress

from pipeline.core.errors import UsageError
from pipeline.runtime.current import read_pointers
from pipeline.runtime.retirement import Retirement, mark_pointers, read_retirement, write_retirement
from pipeline.runtime.run_ids import new_rollback_id
from pipeline.runtime.sealed import DamagedError
from pipeline.store import Store


def retire(store: Store, model: str, reason: str = "", *, undo: bool = False) -> bool:
    """Whether anything changed. If it is cut off, runs keep away, and the same call finishes it."""
    if model not in store.folders("models"):
        raise UsageError(f"{store.uri()} has no release of {model}", "Check the output and the model's name.")
    is_recorded = False
    with suppress(DamagedError):
        last = read_retirement(store, model) or Retirement(retired=False, run_id="")
        is_recorded = last.retired != undo and reason in ("", last.reason)
    is_marked = all(pointer.retired != undo for pointer in read_pointers(store, model).values())
    if undo:
        mark_pointers(store, model, retired=False)
    if not is_recorded:
        write_retirement(store, model, Retirement(not undo, new_rollback_id(store), reason))
    if not undo:
        mark_pointers(store, model, retired=True)
    return not (is_recorded and is_marked)
