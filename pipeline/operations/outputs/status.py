"""What an output serves now. The fields of these records are the keys of `status --json`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pipeline.conversion.release.withdrawals import checkpoint_of, is_withdrawn
from pipeline.core.variants import Precision, Status
from pipeline.operations.outputs.holdings import Holding, Served, models_in, read_holdings
from pipeline.reports.past_runs import PastRuns
from pipeline.runtime.run_ids import time_in
from pipeline.store import Store


@dataclass(frozen=True, kw_only=True)
class VariantStatus:
    model: str
    target: str
    precision: Precision
    release: str
    status: Status
    since: str | None  # in ISO 8601
    checkpoint: Mapping[str, str]  # the SHA-256 of each file that may hold weights
    commit: str | None  # of a hub source
    task_metric: str | None
    task_score: float | None
    recommended: bool
    recommended_reason: str | None
    promoted_from: str | None
    rolled_back: bool
    withdrawn: bool  # by a rollback of another variant
    retired: bool
    left_the_zoo: bool
    deployed_error: str | None


@dataclass(frozen=True)
class Withdrawn:
    model: str
    target: str
    precision: Precision
    release: str
    checkpoint: Mapping[str, str]
    every_variant: bool


@dataclass(frozen=True)
class Retired:
    model: str
    since: str | None
    reason: str


@dataclass
class OutputStatus:
    output: str
    variants: list[VariantStatus] = field(default_factory=list)
    withdrawn: list[Withdrawn] = field(default_factory=list)
    retired: list[Retired] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by the folder under `models/`


def read_status(store: Store, only: Sequence[str] = ()) -> OutputStatus:
    models, past, status = models_in(store, only), PastRuns(store), OutputStatus(store.uri())
    for holding in read_holdings(store, models):
        status.variants += (_status_of(served, holding, past) for served in holding.served.values())
        status.withdrawn += _withdrawn(holding)
        status.errors |= holding.errors
        if (retirement := holding.retirement) and retirement.retired:
            status.retired.append(Retired(holding.model, _time_of(retirement.run_id), retirement.reason))
    return status


def _status_of(served: Served, holding: Holding, past: PastRuns) -> VariantStatus:
    pointer, manifest = served.pointer, served.manifest
    variant, score = manifest.variant, manifest.quality
    recommendation = holding.recommended.get(variant.target)
    if holding.is_retired or not (recommendation and recommendation.precision == variant.precision):
        recommendation = None
    return VariantStatus(
        **variant._asdict(),
        release=served.release,
        status=pointer.status,
        since=_time_of(pointer.since or pointer.run_id),
        checkpoint=checkpoint_of(manifest.source.files),
        commit=manifest.source.commit,
        task_metric=score.metric if score else None,
        task_score=score.score if score else None,
        recommended=recommendation is not None,
        recommended_reason=recommendation.reason if recommendation else None,
        promoted_from=pointer.promoted_from or None,
        rolled_back=pointer.rolled_back,
        withdrawn=is_withdrawn(pointer, manifest, holding.withdrawals),
        retired=holding.is_retired,
        left_the_zoo=past.has_left(pointer, manifest),
        deployed_error=past.fault_of(variant, served.release),
    )


def _withdrawn(holding: Holding) -> Iterator[Withdrawn]:
    # A release may have a second entry, from a time when its manifest could not be read.
    for e in {e.release: e for e in sorted(holding.in_force, key=lambda e: bool(e.checkpoint))}.values():
        yield Withdrawn(holding.model, e.target, e.precision, e.release, e.checkpoint, e.every_variant)


def _time_of(run_id: str) -> str | None:
    with suppress(ValueError):  # the oldest pointers name no run
        return f"{time_in(run_id):%Y-%m-%dT%H:%M:%SZ}"
    return None
