"""`retired.json`: a model that is out of service. It holds off runs, while its pointers hold off readers."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pipeline.core.errors import NotFoundError
from pipeline.runtime.current import Current, current_path, variants_in
from pipeline.runtime.sealed import DamagedError, seal, typed, unseal
from pipeline.store import Store

RETIRED_FILE = "retired.json"  # in a model's folder


@dataclass(frozen=True)
class Retirement:
    retired: bool  # False once it is undone: only `gc` needs the right to delete
    run_id: str  # of the command that wrote it, which tells when that was
    reason: str = ""


def retirement_path(model: str) -> str:
    return f"models/{model}/{RETIRED_FILE}"


def read_retirement(store: Store, model: str) -> Retirement | None:
    """The last word on it, which may be that it was undone."""
    path = retirement_path(model)
    try:
        return typed(unseal(store.read(path), store.uri(path)), Retirement, store.uri(path))
    except NotFoundError:
        return None
    except DamagedError as error:
        raise DamagedError(error.cause, "Run `convert-fleet retire` again, with or without --undo.") from None


def is_retired(store: Store, model: str) -> bool:
    retirement = read_retirement(store, model)
    return retirement is not None and retirement.retired


def write_retirement(store: Store, model: str, retirement: Retirement) -> None:
    store.write(retirement_path(model), seal(vars(retirement)))


def mark_pointers(store: Store, model: str, *, retired: bool) -> None:
    """Nothing else in them changes, so undoing gives back the very bytes."""

    def marked(uri: str, data: bytes | None) -> bytes | None:
        with suppress(DamagedError):  # it names no release as it is
            found = Current.from_bytes(data or b"", uri, strict=False, even_retired=True)
            if found.retired != retired:
                return replace(found, retired=retired).to_bytes()
        return None

    for path in map(current_path, variants_in(store, model)):
        store.update(path, partial(marked, store.uri(path)))
