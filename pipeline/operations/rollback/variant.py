"""Pointing a variant back at an earlier release, and letting what that withdrew be published again."""

from contextlib import suppress
from dataclasses import replace

from pipeline.conversion.release.withdrawals import (
    Withdrawal,
    checkpoint_in,
    is_withdrawn,
    merged,
    newer_than,
    read_withdrawals,
    record,
    unrecorded,
    withdraw,
)
from pipeline.core.errors import FleetError, NotFoundError, UsageError
from pipeline.core.variants import Status, Variant
from pipeline.runtime.checkout import check_out
from pipeline.runtime.current import Current, current_path, read_pointers
from pipeline.runtime.manifest import Manifest, as_proven, read_manifest, read_manifests
from pipeline.runtime.run_ids import new_rollback_id, run_ids
from pipeline.runtime.sealed import DamagedError
from pipeline.store import Store


class Rollback:
    """Of one variant. Nothing is written before `carry_out`."""

    def __init__(self, store: Store, variant: Variant) -> None:
        self.store, self.variant = store, variant
        path = current_path(variant)
        try:
            self._pointer = store.read(path)
        except NotFoundError:
            raise UsageError(
                f"{variant} has no release: {store.uri(path)} does not exist",
                "Check the output, model, target and precision.",
            ) from None
        self.before = Current.from_bytes(self._pointer, store.uri(path), strict=False)
        self._is_damaged = self.before.to_bytes() != self._pointer
        self.manifests = read_manifests(store, variant)
        self._known = read_withdrawals(store, variant.model)
        self._inferred = unrecorded(store, {variant: self.before}, self._known)

    def earlier(self) -> list[str]:
        """Those that were current before, the last one first, but none that is newer or was withdrawn."""
        manifests, standing = self.manifests, self.manifests.get(self.before.release)
        if self._is_damaged:
            uri = self.store.uri(current_path(self.variant))
            raise DamagedError(f"{uri} is damaged, so name the release to use", _choices(manifests))
        in_force = [entry for entry in (*self._known, *self._inferred) if not entry.reinstated]
        return [
            name
            for name in self.before.previous
            if name in manifests and (standing is None or manifests[name].run_id < standing.run_id)
            if not any(entry.covers(name, manifests[name]) for entry in in_force)
        ]

    def checked(self, chosen: str) -> Current:
        """The pointer to that release. Raises DamagedError unless its files are whole."""
        before = self.before
        if chosen == before.release and not self._is_damaged:
            return before
        with check_out(self.store, f"{self.variant.folder}/{chosen}") as checkout:
            status = _status(self.store, chosen, checkout.manifest)
        pointer = Current(chosen, status, before.inputs, rolled_back=bool(self._left_for(chosen)))
        if before.promoted_from and self.manifests[chosen].run_id not in run_ids(self.store):
            pointer = replace(pointer, promoted_from=before.promoted_from)
        return pointer.after(before)

    def carry_out(self, after: Current) -> Current:
        if after is self.before:
            return after
        store, variant, manifests, chosen = self.store, self.variant, self.manifests, after.release
        left = self._left_for(chosen)
        entries = [*self._inferred, *withdraw(variant, left, after, manifests)]
        record(store, variant.model, entries)
        # A run that starts from here on reads the record, and one that is under way has an older id.
        after = replace(after, run_id=new_rollback_id(store))

        def swap(found: bytes | None) -> bytes:
            if found not in (self._pointer, after.to_bytes()):
                raise FleetError(
                    f"{variant} got another release meanwhile, and was not rolled back", "Try again."
                )
            return after.to_bytes()

        store.update(current_path(variant), swap)
        # To name a release is to want it, so an earlier one of its checkpoint no longer holds that back.
        earlier, checkpoint = manifests.keys() - left, checkpoint_in(manifests[chosen])
        wanted = [
            entry
            for entry in merged(self._known, entries)
            if entry.is_of(variant)
            if entry.covers(chosen, manifests[chosen])
            or (entry.release in earlier and entry.has_checkpoint(*checkpoint))
        ]
        record(store, variant.model, [replace(entry, reinstated=True) for entry in wanted])
        return after

    def _left_for(self, chosen: str) -> list[str]:
        is_blameless = self.before.rolled_back or self._is_damaged
        return [*newer_than(chosen, self.manifests), *([] if is_blameless else [self.before.release])]


def roll_back(store: Store, variant: Variant, release: str | None = None) -> tuple[Current, Current]:
    """The pointer before and after. `release` is an id or the start of one."""
    rollback = Rollback(store, variant)
    wanted = rollback.earlier() if release is None else [named(release, rollback.manifests, variant)]
    if not wanted:
        raise UsageError(f"{variant} has no earlier release to go back to", _choices(rollback.manifests))
    return rollback.before, rollback.carry_out(rollback.checked(wanted[0]))


def reinstate(store: Store, model: str, release: str | None = None) -> list[Withdrawal]:
    """Lift a model's withdrawals, or those of one release's checkpoint, and return them."""
    pointers = read_pointers(store, model)
    try:
        known, anew = read_withdrawals(store, model), False
    except DamagedError:
        if release is not None:
            raise
        known, anew = [], True
    entries = merged(known, unrecorded(store, pointers, known))
    lifted = in_force = [entry for entry in entries if not entry.reinstated]
    if release is not None:
        asked = [entry for entry in in_force if release and entry.release.startswith(release)]
        if len({entry.release for entry in asked}) != 1:
            listed = ", ".join(dict.fromkeys(entry.release[:12] for entry in in_force)) or "none"
            raise UsageError(
                f"{release!r} does not name one withdrawn release of {model}", f"It has: {listed}."
            )
        lifted = [entry for entry in in_force if any(_go_together(entry, other) for other in asked)]
    elif not (pointers or entries or anew):
        raise UsageError(f"{store.uri()} has no release of {model}", "Check the output and the model's name.")
    record(store, model, [replace(entry, reinstated=True) for entry in lifted], anew=anew)
    return lifted


def kept_its_checkpoint(store: Store, model: str, left: str) -> bool:
    """Whether the rollback that left this release went to another of the same checkpoint."""
    entries = read_withdrawals(store, model)
    return any(e.release == left and e.checkpoint and not (e.every_variant or e.reinstated) for e in entries)


def still_serving(store: Store, model: str) -> list[Variant]:
    """The variants whose current release is of a checkpoint that a rollback of another has withdrawn."""
    entries = read_withdrawals(store, model)
    serving = []
    for variant, pointer in read_pointers(store, model).items():
        with suppress(NotFoundError, DamagedError):
            if is_withdrawn(pointer, read_manifest(store, f"{variant.folder}/{pointer.release}"), entries):
                serving.append(variant)
    return serving


def _go_together(entry: Withdrawal, named: Withdrawal) -> bool:
    """Whether `entry` would go on holding back what `named` does."""
    same_variant = (entry.target, entry.precision) == (named.target, named.precision)
    return entry.release == named.release or (
        entry.has_checkpoint(named.checkpoint, named.graph) and (same_variant or entry.every_variant)
    )


def named(prefix: str, manifests: dict[str, Manifest], owner: Variant | str) -> str:
    matches = [name for name in manifests if prefix and name.startswith(prefix)]
    if len(matches) != 1:
        count = "several releases" if matches else "no whole release"
        raise UsageError(f"{owner} has {count} whose id starts with {prefix!r}", _choices(manifests))
    return matches[0]


def _choices(manifests: dict[str, Manifest]) -> str:
    newest_first = sorted(manifests.items(), key=lambda item: item[1].run_id, reverse=True)[:10]
    listed = ", ".join(f"{name[:12]} (run {manifest.run_id})" for name, manifest in newest_first)
    return f"--release takes one of: {listed}." if listed else "Run the zoo again."


def _status(store: Store, release: str, manifest: Manifest) -> Status:
    with suppress(NotFoundError, DamagedError):
        return as_proven(store, release, manifest).status
    return manifest.status
