"""Why one output's release should not replace another's. Nothing here reads or writes."""

from collections.abc import Iterator

from pipeline.conversion.quality.gates import past_the_current
from pipeline.conversion.release.compatibility import call_breaks
from pipeline.conversion.release.servers import gpu_changes, software_changes
from pipeline.conversion.release.withdrawals import Withdrawal, checkpoint_in
from pipeline.core.backends import TRAITS
from pipeline.core.scores import TaskScore
from pipeline.core.task_metrics import METRICS
from pipeline.operations.outputs.holdings import Holding, Served
from pipeline.runtime.manifest import Manifest
from pipeline.zoo.schema import OwnMetric, Quality


def breaks(old: Manifest, new: Manifest) -> list[str]:
    """What could stop working for those who load `old` and call it."""
    found = call_breaks(old, new)
    if old.backend != new.backend:
        found.append(f"it needed {old.backend} and needs {new.backend}")
    elif TRAITS[old.backend].gpu != "none":
        for name in old.graphs.keys() & new.graphs.keys():
            was, now = old.graphs[name].built_for, new.graphs[name].built_for
            found += [*software_changes(old.backend, was, now), *gpu_changes(was, now)]
    return list(dict.fromkeys(found))


def is_rollback(old: Served, new: Served, holder: Holding) -> bool:
    """Whether the `holder` of `new` went back to it from `old`."""
    has_left = old.release in new.pointer.previous or holder.withdrawal_of(old) is not None
    return has_left and new.manifest.run_id < old.manifest.run_id


def downgrades(old: Served, new: Served) -> Iterator[str]:
    if new.manifest.run_id < old.manifest.run_id:
        yield f"it is of run {new.manifest.run_id}, and the current one of the later {old.manifest.run_id}"
    if (old.pointer.status, new.pointer.status) == ("validated", "built"):
        yield "it is only built, and the current one is validated"
    was, now = old.manifest.quality, new.manifest.quality
    if (
        was
        and now
        and was.basis == now.basis
        and past_the_current(_default_limits(now), now.score, was.score)
    ):
        yield f"its {now.metric} is {now.score:.4g}, and the current one's is {was.score:.4g}"


def _default_limits(score: TaskScore) -> Quality:
    """A promotion reads no zoo, and a manifest has only the name of a user's function."""
    own = OwnMetric.model_construct(function=score.metric, higher_is_better=score.higher_is_better)
    named = (
        name
        for name, traits in METRICS.items()
        if (name, traits.higher_is_better) == (score.metric, score.higher_is_better)
    )
    return Quality.model_construct(metric=next(named, own))


def holds_back(destination: Holding, source: Holding, new: Served) -> Withdrawal | None:
    """The destination's withdrawal that would keep a run from publishing `new`.

    One that the source shares does not: the source was rolled back from the same release, and chose `new`.
    """
    shared = {entry.release for entry in source.in_force}
    for entry in destination.in_force:
        # Where nothing says what was withdrawn, any checkpoint may be it.
        is_it = not entry.checkpoint or entry.has_checkpoint(*checkpoint_in(new.manifest))
        is_barred = is_it and entry.is_of(new.manifest.variant) and entry.release not in shared
        if is_barred or entry.covers(new.release, new.manifest):
            return entry
    return None
