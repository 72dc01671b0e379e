"""`current.json`: which release of a variant to deploy. It is replaced atomically, and last."""

import re
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import get_args

from pipeline.core.errors import NotFoundError, UsageError
from pipeline.core.variants import Precision, Status, Variant
from pipeline.runtime.run_ids import is_later
from pipeline.runtime.sealed import DamagedError, seal, unseal
from pipeline.store import Store

CURRENT_FILE = "current.json"
VALIDATIONS_FOLDER = "validations"
WITHDRAWALS_FILE = "withdrawn.json"  # in a model's folder
RELEASE_ID = re.compile(r"[0-9a-f]{64}")
_PREVIOUS_KEPT = 20
_ONLY_IF_SET = ("since", "promoted_from", "retired")  # so that older pointers still match their bytes
_RETIRED_RELEASE = "retired_release"


class RetiredError(UsageError):
    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(
            cause, remedy or "To serve it again, run `convert-fleet retire OUTPUT MODEL --undo`."
        )


@dataclass(frozen=True)
class Current:
    release: str
    status: Status
    inputs: str  # a digest of the source, code, data and options that the run saw
    run_id: str = ""  # of the run or rollback that wrote it
    rolled_back: bool = False  # whether a rollback wrote it, and withdrew another release
    previous: tuple[str, ...] = ()  # the releases that were current before, newest first
    since: str = ""  # the run that made the release current, where that is not `run_id`
    promoted_from: str = ""  # the output that the release was copied from
    retired: bool = False

    def to_bytes(self) -> bytes:
        """A retired one names no `release`, so that even a reader who knows of no retirement stops."""
        content = {name: value for name, value in vars(self).items() if value or name not in _ONLY_IF_SET}
        return seal(content | {"release": None, _RETIRED_RELEASE: self.release} if self.retired else content)

    @classmethod
    def from_bytes(
        cls, data: bytes, uri: str, *, strict: bool = True, even_retired: bool = False
    ) -> "Current":
        content = unseal(data, uri, strict=strict)
        content["retired"] = _RETIRED_RELEASE in content
        if content["retired"]:
            if not even_retired:
                raise RetiredError(f"{uri} names no release, because its model is retired")
            content["release"] = content[_RETIRED_RELEASE]
        given = {field.name: content[field.name] for field in fields(cls) if field.name in content}
        if not {"status", "inputs"} <= given.keys() or not RELEASE_ID.fullmatch(str(given.get("release"))):
            raise DamagedError(f"{uri} is damaged: it names no release", "The next run writes it again.")
        previous = given.get("previous")
        return cls(**{**given, "previous": tuple(map(str, previous)) if isinstance(previous, list) else ()})

    def after(self, earlier: "Current | None") -> "Current":
        """This pointer, remembering the one it replaces."""
        releases = dict.fromkeys((earlier.release, *earlier.previous) if earlier else ())
        releases.pop(self.release, None)
        pointer = replace(self, previous=tuple(releases)[:_PREVIOUS_KEPT])
        if earlier is None or earlier.release != self.release:
            return pointer
        origin = self.promoted_from or earlier.promoted_from
        return replace(pointer, since=earlier.since or earlier.run_id, promoted_from=origin)


def current_path(variant: Variant) -> str:
    return f"{variant.folder}/{CURRENT_FILE}"


def read_current(
    store: Store, variant: Variant, *, strict: bool = True, even_retired: bool = False
) -> Current | None:
    path = current_path(variant)
    try:
        return Current.from_bytes(store.read(path), store.uri(path), strict=strict, even_retired=even_retired)
    except NotFoundError:
        return None


def variants_in(store: Store, model: str) -> list[Variant]:
    """Those that have a folder in the output."""
    return [
        Variant._make((model, target, precision))
        for target in store.folders(f"models/{model}")
        for precision in store.folders(f"models/{model}/{target}")
        if precision in get_args(Precision)
    ]


def read_pointers(store: Store, model: str) -> dict[Variant, Current]:
    """All that can be read, even if they were edited or are retired."""
    pointers = {}
    for variant in variants_in(store, model):
        with suppress(DamagedError):
            if pointer := read_current(store, variant, strict=False, even_retired=True):
                pointers[variant] = pointer
    return pointers


def promote(store: Store, variant: Variant, wanted: Current) -> Current:
    """Make `wanted` current, and return what is current afterwards.

    It does not replace what a later run wrote, nor a validated release with one that was only built.
    Raises RetiredError if the model is retired.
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
