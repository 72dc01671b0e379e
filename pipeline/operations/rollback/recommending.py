"""Keeping a model's recommendations off the checkpoints that a rollback withdrew."""

from contextlib import suppress
from dataclasses import replace

from pipeline.conversion.release.recommend import Candidate, choose
from pipeline.conversion.release.withdrawals import same_checkpoint
from pipeline.core.errors import NotFoundError
from pipeline.core.variants import Variant
from pipeline.operations.rollback.variant import still_serving
from pipeline.reports.past_runs import PastRuns
from pipeline.reports.release_row import release_row
from pipeline.runtime.current import Current, read_pointers
from pipeline.runtime.manifest import Manifest, as_proven, read_manifest
from pipeline.runtime.recommendation import Recommendation, read_recommendation, write_recommendation
from pipeline.runtime.run_ids import new_rollback_id
from pipeline.runtime.sealed import DamagedError
from pipeline.store import Store


def leave_what_is_withdrawn(store: Store, model: str) -> list[Variant]:
    """Returns the variants that have become recommended."""
    withdrawn, pointers, moved_to = still_serving(store, model), read_pointers(store, model), []
    for target in dict.fromkeys(variant.target for variant in pointers):
        with suppress(DamagedError):  # the next run writes it again
            if not (last := read_recommendation(store, model, target)):
                continue
            chosen = last
            if Variant(model, target, last.precision) in withdrawn:
                others = {
                    v: each for v, each in pointers.items() if v.target == target and v not in withdrawn
                }
                chosen = _among(store, others, last)
            # Even an unchanged one is signed anew, so that a run which is under way cannot replace it.
            write_recommendation(store, model, target, replace(chosen, run_id=new_rollback_id(store)))
            if chosen.precision != last.precision:
                moved_to.append(Variant(model, target, chosen.precision))
    return moved_to


def _among(store: Store, pointers: dict[Variant, Current], last: Recommendation) -> Recommendation:
    past, fit = PastRuns(store), list[Manifest]()
    for variant, pointer in pointers.items():
        with suppress(NotFoundError, DamagedError):
            manifest = read_manifest(store, f"{variant.folder}/{pointer.release}")
            if manifest.status != pointer.status:
                manifest = as_proven(store, pointer.release, manifest)
            is_unfit = past.has_left(pointer, manifest) or past.fault_of(variant, pointer.release)
            if pointer.rolled_back or not is_unfit:
                fit.append(manifest)
    if not fit:
        return last
    newest = max(fit, key=lambda manifest: manifest.run_id)
    rows = [release_row("", each) for each in fit if same_checkpoint(each, newest)]
    precision, reason = choose(
        [
            Candidate(r.precision, r.artifact_bytes or 1, r.latency_ms, last.speedups.get(r.precision))
            for r in rows
        ],
        last,
    )
    return replace(last, precision=precision, reason=reason)
