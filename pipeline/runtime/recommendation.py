"""`recommended.json`: which of a model's variants to deploy on one target."""

from contextlib import suppress
from dataclasses import dataclass, field

from pipeline.core.errors import NotFoundError, UsageError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.variants import Precision
from pipeline.runtime.current import CURRENT_FILE, Current
from pipeline.runtime.run_ids import is_later
from pipeline.runtime.sealed import DamagedError, seal, typed, unseal
from pipeline.store import Store

RECOMMENDED_FILE = "recommended.json"  # in a target's folder


@dataclass(frozen=True)
class Recommendation:
    """It names a variant and no release, so it follows that variant's `current.json`."""

    precision: Precision
    reason: str
    run_id: str = ""  # of the run or command that wrote it
    zoo: str = ""  # the name of the file that lists the variant
    speedups: dict[Precision, float] = field(default_factory=dict)  # of each variant, when it was last timed

    def to_bytes(self) -> bytes:
        return seal(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes, uri: str) -> "Recommendation":
        try:
            return typed(unseal(data, uri), cls, uri)
        except DamagedError as error:
            raise DamagedError(error.cause, "The next run writes it again.") from None


def recommendation_path(model: str, target: str) -> str:
    return f"models/{model}/{target}/{RECOMMENDED_FILE}"


def read_recommendation(store: Store, model: str, target: str) -> Recommendation | None:
    path = recommendation_path(model, target)
    try:
        return Recommendation.from_bytes(store.read(path), store.uri(path))
    except NotFoundError:
        return None


def write_recommendation(store: Store, model: str, target: str, wanted: Recommendation) -> Recommendation:
    """Returns what stands afterwards: it does not replace what a later run or rollback wrote."""
    path, standing = recommendation_path(model, target), wanted

    def change(data: bytes | None) -> bytes | None:
        nonlocal standing
        standing = wanted
        with suppress(DamagedError):
            found = Recommendation.from_bytes(data or b"", store.uri(path))
            if is_later(store, found.run_id, wanted.run_id):
                standing = found
                return None
        return wanted.to_bytes()

    store.update(path, change)
    return standing


def release_to_serve(store: Store) -> str:
    """Its folder within a store whose root is a model's target, a variant, or the release itself."""
    if store.stat(CURRENT_FILE):
        return _current_release(store, CURRENT_FILE)
    if store.stat(MANIFEST_FILE):
        return ""
    if store.stat(RECOMMENDED_FILE):
        chosen = Recommendation.from_bytes(store.read(RECOMMENDED_FILE), store.uri(RECOMMENDED_FILE))
        return f"{chosen.precision}/{_current_release(store, f'{chosen.precision}/{CURRENT_FILE}')}"
    raise UsageError(
        f"{store.uri()} has neither {MANIFEST_FILE} nor {CURRENT_FILE} nor {RECOMMENDED_FILE}",
        "Give OUTPUT/models/<model>/<target>/<precision>, or a release's folder in it. The target's folder "
        "will do once a run has recommended one of its variants.",
    )


def _current_release(store: Store, pointer: str) -> str:
    return Current.from_bytes(store.read(pointer), store.uri(pointer)).release
