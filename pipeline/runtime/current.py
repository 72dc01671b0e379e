"""`current.json`: which release of a variant to deploy. It is replaced atomically, and last."""

import re
from dataclasses import dataclass, fields, replace

from pipeline.core.errors import NotFoundError
from pipeline.core.variants import Status, Variant
from pipeline.runtime.run_ids import is_later
from pipeline.runtime.sealed import DamagedError, seal, unseal
from pipeline.store import Store

CURRENT_FILE = "current.json"
VALIDATIONS_FOLDER = "validations"
WITHDRAWALS_FILE = "withdrawn.json"  # in a model's folder
RELEASE_ID = re.compile(r"[0-9a-f]{64}")
_PREVIOUS_KEPT = 20


@dataclass(frozen=True)
class Current:
    release: str
    status: Status
    inputs: str  # a digest of the source, code, data and options that the run saw
    run_id: str = ""  # of the run or rollback that wrote it
    rolled_back: bool = False  # whether a rollback wrote it, and withdrew another release
    previous: tuple[str, ...] = ()  # the releases that were current before, newest first

    def to_bytes(self) -> bytes:
        return seal(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes, uri: str, *, strict: bool = True) -> "Current":
        content = unseal(data, uri, strict=strict)
        given = {field.name: content[field.name] for field in fields(cls) if field.name in content}
        if not {"status", "inputs"} <= given.keys() or not RELEASE_ID.fullmatch(str(given.get("release"))):
            raise DamagedError(f"{uri} is damaged: it names no release", "The next run writes it again.")
        previous = given.get("previous")
        return cls(**{**given, "previous": tuple(map(str, previous)) if isinstance(previous, list) else ()})

    def after(self, earlier: "Current | None") -> "Current":
        """This pointer, remembering the one it replaces."""
        releases = dict.fromkeys((earlier.release, *earlier.previous) if earlier else ())
        releases.pop(self.release, None)
        return replace(self, previous=tuple(releases)[:_PREVIOUS_KEPT])


def current_path(variant: Variant) -> str:
    return f"{variant.folder}/{CURRENT_FILE}"


def read_current(store: Store, variant: Variant, *, strict: bool = True) -> Current | None:
    path = current_path(variant)
    try:
        return Current.from_bytes(store.read(path), store.uri(path), strict=strict)
    except NotFoundError:
        return None


def promote(store: Store, variant: Variant, wanted: Current) -> Current:
    """Make `wanted` current, and return what is current afterwards.

    It does not replace what a later run wrote, nor a validated release with one that was only built.
    """
    path, standing = current_path(variant), wanted

    def change(data: bytes | None) -> bytes | None:
        nonlocal standing
        try:
            found = Current.from_bytes(data, store.uri(path), strict=False) if data else None
        except DamagedError:
            found = None
        # A damaged pointer has no say, nor has a run id in the future: it would stay there for ever.
        if found and found.to_bytes() == data:
            is_better = (found.status, wanted.status) == ("validated", "built")
            if is_better or is_later(store, found.run_id, wanted.run_id):
                standing = found
                return None
        standing = wanted.after(found)
        return standing.to_bytes()

    store.update(path, change)
    return standing


def validation_path(variant: Variant, release: str) -> str:
    return f"{variant.folder}/{VALIDATIONS_FOLDER}/{release}.json"
