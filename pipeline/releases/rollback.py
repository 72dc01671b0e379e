"""Pointing a variant back at an earlier release."""

from contextlib import suppress

from pipeline.errors import FleetError, NotFoundError, UsageError
from pipeline.releases.checkout import check_out
from pipeline.releases.current import (
    RELEASE_ID,
    Current,
    current_path,
    new_run_id,
    validation_path,
)
from pipeline.releases.manifest import Manifest, read_manifest
from pipeline.releases.sealed import DamagedError, unseal
from pipeline.store import Store
from pipeline.variants import Status, Variant


def roll_back(store: Store, variant: Variant, release: str | None = None) -> tuple[Current, Current]:
    """The pointer before and after. `release` is an id or the start of one."""
    path = current_path(variant)
    try:
        pointer = store.read(path)
    except NotFoundError:
        raise UsageError(
            f"{variant} has no release: {store.uri(path)} does not exist",
            "Check the output, model, target and precision.",
        ) from None
    before = Current.from_bytes(pointer, store.uri(path), strict=False)
    damaged = before.to_bytes() != pointer
    manifests = _manifests(store, variant)
    if damaged and release is None:
        raise DamagedError(f"{store.uri(path)} is damaged, so name the release to use", _choices(manifests))
    chosen = (
        _named(release, manifests, variant) if release is not None else _earlier(before, manifests, variant)
    )
    if chosen == before.release and not damaged:
        return before, before
    with check_out(store, f"{variant.folder}/{chosen}") as checkout:
        status = _status(store, chosen, checkout.manifest)
    # Going forward again, to the newest release, lifts the hold.
    newest = max(manifests, key=lambda name: manifests[name].run_id)
    held = chosen != newest or not (before.rolled_back or damaged)
    # With the same `inputs`, runs leave it alone; with a new run id, so does one that is under way.
    after = Current(chosen, status, before.inputs, new_run_id(), rolled_back=held).after(before)

    def swap(found: bytes | None) -> bytes:
        if found not in (pointer, after.to_bytes()):
            raise FleetError(
                f"{variant} got another release meanwhile, and was not rolled back", "Try again."
            )
        return after.to_bytes()

    store.update(path, swap)
    return before, after


def _manifests(store: Store, variant: Variant) -> dict[str, Manifest]:
    found = {}
    for name in filter(RELEASE_ID.fullmatch, store.folders(variant.folder)):
        with suppress(NotFoundError, DamagedError):
            found[name] = read_manifest(store, f"{variant.folder}/{name}")
    return found


def _named(prefix: str, manifests: dict[str, Manifest], variant: Variant) -> str:
    matches = [name for name in manifests if prefix and name.startswith(prefix)]
    if len(matches) != 1:
        count = "several releases" if matches else "no whole release"
        raise UsageError(f"{variant} has {count} whose id starts with {prefix!r}", _choices(manifests))
    return matches[0]


def _earlier(current: Current, manifests: dict[str, Manifest], variant: Variant) -> str:
    """The last one that was current before, but none that is newer: a second rollback goes further back."""
    standing = manifests.get(current.release)
    for name in current.previous:
        if name in manifests and (standing is None or manifests[name].run_id < standing.run_id):
            return name
    raise UsageError(f"{variant} has no earlier release to go back to", _choices(manifests))


def _choices(manifests: dict[str, Manifest]) -> str:
    newest_first = sorted(manifests.items(), key=lambda item: item[1].run_id, reverse=True)[:10]
    listed = ", ".join(f"{name[:12]} (run {manifest.run_id})" for name, manifest in newest_first)
    return f"--release takes one of: {listed}." if listed else "Run the zoo again."


def _status(store: Store, release: str, manifest: Manifest) -> Status:
    proof = validation_path(manifest.variant, release)
    with suppress(NotFoundError, DamagedError):
        unseal(store.read(proof), store.uri(proof))
        return "validated"
    return manifest.status
