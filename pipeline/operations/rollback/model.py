"""Taking all of a model's variants back to one checkpoint."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeline.conversion.release.withdrawals import is_withdrawn, read_withdrawals, same_checkpoint
from pipeline.core.errors import FleetError, UsageError
from pipeline.core.variants import Variant
from pipeline.operations.rollback.variant import Rollback, named
from pipeline.runtime.current import Current, current_path, variants_in
from pipeline.runtime.manifest import Manifest
from pipeline.store import Store

_ONE_VARIANT = "To move one variant to an earlier release, give --target and --precision."


class RolledBack(NamedTuple):
    moves: dict[Variant, tuple[Current, Current]]  # the pointers before and after
    notes: list[str]


class _Destination(NamedTuple):
    checkpoint: Manifest  # a release of it
    releases: dict[Rollback, str]
    stranded: list[Variant]  # they serve a newer checkpoint, and have no release of this one


def roll_back_model(
    store: Store, model: str, target: str | None = None, release: str | None = None, *, partial: bool = False
) -> RolledBack:
    """Every release is checked before any pointer moves. If it is cut off, the same call finishes it."""
    variants = [each for each in variants_in(store, model) if target in (None, each.target)]
    rollbacks = [Rollback(store, each) for each in variants if store.stat(current_path(each))]
    if not rollbacks:
        raise UsageError(
            f"{store.uri()} has no release of {model}" + (f" for target {target}" if target else ""),
            "Check the output and the names.",
        )
    possible = _earlier(rollbacks) if release is None else [_named(rollbacks, release)]
    if not possible:
        raise UsageError(f"{model} has no earlier checkpoint to go back to", _ONE_VARIANT)
    goal = next((each for each in possible if partial or not each.stranded), None)
    if goal is None:
        raise UsageError(
            f"Nothing was rolled back: the checkpoint of run {possible[0].checkpoint.run_id} has no "
            f"release in {_listed(possible[0].stranded)}",
            "Add --partial to move the other variants.",
        )
    checked = {rollback: rollback.checked(name) for rollback, name in goal.releases.items()}
    moves: dict[Variant, tuple[Current, Current]] = {}
    for rollback, pointer in checked.items():
        try:
            moves[rollback.variant] = rollback.before, rollback.carry_out(pointer)
        except FleetError as error:
            remedy = f"To finish, run it again with --release {goal.releases[rollback][:12]}."
            raise FleetError(f"The rollback stopped at {rollback.variant}: {error.cause}", remedy) from error
    notes = []
    if goal is not possible[0]:
        notes.append(
            f"It went past the checkpoint of run {possible[0].checkpoint.run_id}, which has no release in "
            f"{_listed(possible[0].stranded)}."
        )
    if stayed := [each.variant for each in rollbacks if each not in checked]:
        notes.append(f"Not moved, for want of a release of that checkpoint: {_listed(stayed)}.")
    return RolledBack(moves, notes)


def _earlier(rollbacks: Sequence[Rollback]) -> list[_Destination]:
    """The checkpoints before the newest that is served, the last one first. Some variants may be there."""
    withdrawals = read_withdrawals(rollbacks[0].store, rollbacks[0].variant.model)
    options = {each: each.earlier() for each in rollbacks}
    served = {each: each.manifests.get(each.before.release) for each in rollbacks}
    newest = max(filter(None, served.values()), key=lambda manifest: manifest.run_id, default=None)
    for each, manifest in served.items():
        if manifest and not is_withdrawn(each.before, manifest, withdrawals):
            options[each].insert(0, each.before.release)
    manifests = (each.manifests[name] for each, names in options.items() for name in names)
    return [
        _destination(manifest, options)
        for manifest in sorted(manifests, key=lambda manifest: manifest.run_id, reverse=True)
        if not (newest and same_checkpoint(manifest, newest))
    ]


def _named(rollbacks: Sequence[Rollback], prefix: str) -> _Destination:
    """Of a variant's releases of that checkpoint, it takes the one that was current last."""
    manifests = {name: manifest for each in rollbacks for name, manifest in each.manifests.items()}
    release = named(prefix, manifests, rollbacks[0].variant.model)
    options = {
        each: [
            name for name in (release, each.before.release, *each.before.previous) if name in each.manifests
        ]
        for each in rollbacks
    }
    return _destination(manifests[release], options)


def _destination(checkpoint: Manifest, options: dict[Rollback, list[str]]) -> _Destination:
    releases, stranded = {}, []
    for each, names in options.items():
        served = each.manifests.get(each.before.release)
        if matching := [name for name in names if same_checkpoint(each.manifests[name], checkpoint)]:
            releases[each] = matching[0]
        elif served is None or served.run_id >= checkpoint.run_id:
            stranded.append(each.variant)
    return _Destination(checkpoint, releases, stranded)


def _listed(variants: Iterable[Variant]) -> str:
    return ", ".join(f"{variant.target}/{variant.precision}" for variant in variants)
