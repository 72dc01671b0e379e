"""`withdrawn.json`: what rollbacks took out of service. It outlives the releases that it names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.conversion.checkpoint.adapters.files import BASE_FOLDER
from pipeline.core.errors import NotFoundError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.variants import Precision, Variant
from pipeline.runtime.current import WITHDRAWALS_FILE, Current
from pipeline.runtime.manifest import FileDigest, Manifest, read_manifests
from pipeline.runtime.sealed import DamagedError, seal, unseal
from pipeline.store import Store
from pipeline.store.artifact import Blob, digest_of

_BESIDE_THE_WEIGHTS = (".json", ".md", ".txt", ".yaml", ".yml", ".log", ".csv", ".py")


@dataclass(frozen=True)
class Withdrawal:
    target: str
    precision: Precision
    release: str
    inputs: str  # those of the pointer that the rollback wrote
    checkpoint: Mapping[str, str] = field(default_factory=dict)  # empty if the release's manifest was gone
    graph: str = ""  # the digest of the float graph that all precisions start from
    source: str = ""  # in place of `checkpoint`: the digest that a run's report gave its source
    # False if the rollback went to a release of the same checkpoint, which was therefore not at fault.
    every_variant: bool = False
    reinstated: bool = False

    def is_of(self, variant: Variant) -> bool:
        return (self.target, self.precision) == (variant.target, variant.precision)

    def covers(self, release: str, manifest: Manifest) -> bool:
        return self.release == release or (
            self.every_variant and self.has_checkpoint(*checkpoint_in(manifest))
        )

    def has_checkpoint(self, checkpoint: Mapping[str, str], graph: str) -> bool:
        return _are_one(self.checkpoint, self.graph, checkpoint, graph)


def same_checkpoint(one: Manifest, other: Manifest) -> bool:
    return one.source.digest == other.source.digest or _are_one(*checkpoint_in(one), *checkpoint_in(other))


def _are_one(files: Mapping[str, str], graph: str, other_files: Mapping[str, str], other_graph: str) -> bool:
    """Files that are renamed, or come or go as an optimizer's state does, make no new checkpoint."""
    ours, theirs = set(files.values()), set(other_files.values())
    # A trainer's folder keeps the last weights in a subfolder when it writes the next.
    is_overwritten = any(other_files.get(path, sha) != sha for path, sha in files.items())
    has_files = (ours <= theirs or theirs <= ours) and not is_overwritten
    # An adapter's files include its base's, and yet the two are different models.
    has_files &= _has_base(files) == _has_base(other_files)
    return bool(ours and theirs) and (has_files or graph == other_graph)


def _has_base(checkpoint: Mapping[str, str]) -> bool:
    return any(path.startswith(f"{BASE_FOLDER}/") for path in checkpoint)


def checkpoint_of(source_files: Mapping[str, str]) -> dict[str, str]:
    """The digests of those of a source's files that may hold weights."""
    weights = {p: sha for p, sha in source_files.items() if not p.lower().endswith(_BESIDE_THE_WEIGHTS)}
    return weights or dict(source_files)


def graph_of(files: Mapping[str, FileDigest | Blob]) -> str:
    return digest_of({path: file.sha256 for path, file in files.items() if path.startswith(GRAPH_FILE)})


def withdrawals_path(model: str) -> str:
    return f"models/{model}/{WITHDRAWALS_FILE}"


def withdraw(
    variant: Variant, releases: Iterable[str], pointer: Current, manifests: Mapping[str, Manifest]
) -> list[Withdrawal]:
    """The entries for leaving `releases` for the one that `pointer` names."""
    kept, entries = manifests.get(pointer.release), []
    for release in releases:
        entry = Withdrawal(variant.target, variant.precision, release, pointer.inputs)
        if manifest := manifests.get(release):
            checkpoint, graph = checkpoint_in(manifest)
            entry = replace(entry, checkpoint=checkpoint, graph=graph)
            is_at_fault = bool(kept and not entry.has_checkpoint(*checkpoint_in(kept)))
            entry = replace(entry, every_variant=is_at_fault)
        entries.append(entry)
    return entries


def checkpoint_in(manifest: Manifest) -> tuple[dict[str, str], str]:
    """Its files and its float graph. Where the manifest names none, the release's own graph stands in."""
    return checkpoint_of(manifest.source.files), manifest.source.graph or graph_of(manifest.files)


def is_withdrawn(pointer: Current, manifest: Manifest, entries: Sequence[Withdrawal]) -> bool:
    """Whether a current release is of a withdrawn checkpoint, and no person has chosen it since."""
    is_chosen = pointer.rolled_back or any(e.reinstated and e.release == pointer.release for e in entries)
    return not is_chosen and any(e.covers(pointer.release, manifest) for e in entries if not e.reinstated)


def newer_than(release: str, manifests: Mapping[str, Manifest]) -> list[str]:
    return [name for name, manifest in manifests.items() if manifest.run_id > manifests[release].run_id]


def unrecorded(
    store: Store, pointers: Mapping[Variant, Current], recorded: Sequence[Withdrawal]
) -> list[Withdrawal]:
    """What is known of the rollbacks that only a pointer tells of: the record is lost, or was never kept."""
    entries = []
    for variant, pointer in pointers.items():
        if not pointer.rolled_back or any(e.is_of(variant) and e.inputs == pointer.inputs for e in recorded):
            continue
        manifests, last = read_manifests(store, variant), pointer.previous[:1]
        left = newer_than(pointer.release, manifests) if pointer.release in manifests else []
        entries += withdraw(variant, left or last, pointer, manifests)
        if not manifests.keys() >= {pointer.release, *pointer.previous}:  # it may have left these too
            entries += withdraw(variant, last, pointer, {})
    return entries


def read_withdrawals(store: Store, model: str) -> list[Withdrawal]:
    path = withdrawals_path(model)
    try:
        return _parsed(store.read(path), store.uri(path))
    except NotFoundError:
        return []


def record(store: Store, model: str, entries: Sequence[Withdrawal], *, anew: bool = False) -> None:
    """Add the entries, in place of earlier ones for their releases."""
    path = withdrawals_path(model)

    def change(data: bytes | None) -> bytes:
        earlier = [] if data is None or anew else _parsed(data, store.uri(path))
        return seal({"withdrawn": [vars(entry) for entry in merged(earlier, entries)]})

    if entries or anew:
        store.update(path, change)


def merged(earlier: Sequence[Withdrawal], later: Sequence[Withdrawal]) -> list[Withdrawal]:
    return list({(entry.release, bool(entry.graph)): entry for entry in (*earlier, *later)}.values())


def _parsed(data: bytes, uri: str) -> list[Withdrawal]:
    try:
        entries: list[dict[str, Any]] = unseal(data, uri)["withdrawn"]
    except DamagedError as error:
        remedy = "Restore it, or have `convert-fleet reinstate` forget what was withdrawn from this model."
        raise DamagedError(error.cause, remedy) from None
    return [Withdrawal(**entry) for entry in entries]
