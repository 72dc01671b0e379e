"""Making one output's current releases the current releases of another.

For each model, all files are copied before any pointer moves, so a kill leaves only whole releases current.
"""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.conversion.release.withdrawals import Withdrawal, is_withdrawn, merged, record
from pipeline.core.errors import FleetError, UsageError
from pipeline.core.variants import Variant
from pipeline.operations.outputs.copying import copy_file
from pipeline.operations.outputs.holdings import MODELS_AT_ONCE, models_in, read_holding
from pipeline.operations.outputs.offer import Arrival, Delivery, HeldBackError, Offer, Options
from pipeline.reports.past_runs import PastRuns
from pipeline.reports.running import kept_marked
from pipeline.runtime.current import Current, current_path, validation_path
from pipeline.runtime.recommendation import write_recommendation
from pipeline.runtime.run_ids import new_rollback_id
from pipeline.store import Store, is_local


@dataclass(frozen=True)
class Outcome:
    kind: Arrival | Literal["recommended", "skipped", "held back", "failed", "warning"]
    subject: str
    text: str


def promote_output(
    source: Store, destination: Store, only: Sequence[str], options: Options
) -> Iterator[Outcome]:
    """A model or variant that is held back or fails keeps what it had, and the others go on."""
    _require_apart(source, destination)
    models, past, run_id = models_in(source, only), PastRuns(source), new_rollback_id(destination)
    is_over = threading.Event()

    def promote_model(model: str) -> list[Outcome]:
        outcomes: list[Outcome] = []
        try:
            offered, held = read_holding(source, model), read_holding(destination, model)
            outcomes += _carry_out(Offer(source, destination, offered, held, past, run_id, options), is_over)
        except FleetError as error:
            outcomes.append(Outcome("failed", model, str(error)))
        return outcomes

    mark = nullcontext() if options.dry_run else kept_marked(destination, run_id)
    with mark, ThreadPoolExecutor(MODELS_AT_ONCE) as pool:
        try:
            for outcomes in pool.map(promote_model, models):
                yield from outcomes
        finally:
            is_over.set()  # after Ctrl-C, the models that are being copied must not go live unreported


def _require_apart(source: Store, destination: Store) -> None:
    uris = source.uri(), destination.uri()
    origin, goal = (f"{(os.path.realpath(uri) if is_local(uri) else uri).rstrip('/')}/" for uri in uris)
    if goal == origin or goal.startswith(tuple(f"{origin}{top}/" for top in ("models", "runs", "cache"))):
        raise UsageError(f"{uris[1]} is {uris[0]}, or a part of it", "Give another output as TO.")


def _carry_out(offer: Offer, is_over: threading.Event) -> Iterator[Outcome]:
    offered, held, may_write = offer.offered, offer.held, not offer.options.dry_run
    if error := offered.error or held.error:
        raise FleetError(error)
    if held.is_retired or offered.is_retired:
        yield from _retired(offer)
        return
    yield from (Outcome("failed", subject, error) for subject, error in offered.errors.items())
    deliveries: dict[Variant, Delivery] = {}
    for variant, new in offered.served.items():
        if offer.has_left_the_zoo(new):
            yield Outcome("skipped", str(variant), "It has left the zoo, so no run judges it any more.")
            continue
        try:
            delivery = offer.delivery(new)
            if may_write:
                _copy(offer, delivery, is_over)
            deliveries[variant] = delivery
        except FleetError as stop:
            yield Outcome(
                "held back" if isinstance(stop, HeldBackError) else "failed", str(variant), str(stop)
            )
    arriving = [entry for each in deliveries.values() for entry in each.withdrawals]
    withdrawals = merged(held.withdrawals, [*offer.withdrawals_to_carry(), *arriving])
    if may_write:
        if any(each.pointer for each in deliveries.values()):
            _require_unchanged(offer)
        _give_up_if(is_over)
        # With those that only a pointer tells of, since that pointer may now be replaced.
        record(offer.destination, held.model, [entry for entry in withdrawals if entry not in held.recorded])
    for variant, delivery in deliveries.items():
        if may_write and delivery.pointer:
            _swap(offer.destination, variant, held.pointers.get(variant), delivery.pointer)
        yield Outcome(delivery.kind, str(variant), delivery.text)
    yield from _recommend(offer, deliveries)
    replaced = [variant for variant, each in deliveries.items() if each.kind in ("promoted", "rolled back")]
    yield from _warnings(offer, withdrawals, replaced)


def _retired(offer: Offer) -> Iterator[Outcome]:
    held = offer.held
    where = offer.destination if held.is_retired else offer.source
    yield Outcome("skipped", held.model, f"It is retired in {where.uri()}.")
    if held.pointers and not held.is_retired:
        yield Outcome(
            "warning", held.model, f"{offer.destination.uri()} still serves it. Retire it there too."
        )


def _copy(offer: Offer, delivery: Delivery, is_over: threading.Event) -> None:
    new = delivery.new
    for name in delivery.files:
        copy_file(offer.source, offer.destination, new, name)
        _give_up_if(is_over)
    if delivery.validation:
        offer.destination.write(validation_path(new.manifest.variant, new.release), delivery.validation)


def _give_up_if(is_over: threading.Event) -> None:
    if is_over.is_set():
        raise CancelledError


def _require_unchanged(offer: Offer) -> None:
    """Copying takes a while, in which somebody may have rolled the model back or retired it."""
    for store, before in ((offer.source, offer.offered), (offer.destination, offer.held)):
        now = read_holding(store, before.model)
        was, has = ((each.pointers, each.withdrawals, each.retirement, each.error) for each in (before, now))
        if was != has:
            raise FleetError(f"It changed in {store.uri()} while it was being copied", "Promote again.")


def _swap(store: Store, variant: Variant, before: Current | None, after: Current) -> None:
    path = current_path(variant)

    def swap(data: bytes | None) -> bytes:
        if (data and Current.from_bytes(data, store.uri(path))) not in (before, after):
            raise FleetError(
                f"{store.uri(path)} changed while the release was being copied", "Promote again."
            )
        return after.to_bytes()

    store.update(path, swap)


def _recommend(offer: Offer, arrived: Collection[Variant]) -> Iterator[Outcome]:
    model = offer.offered.model
    for target, wanted in offer.offered.recommended.items():
        chosen, standing = Variant(model, target, wanted.precision), offer.held.recommended.get(target)
        if chosen not in arrived or (standing and replace(standing, run_id=wanted.run_id) == wanted):
            continue
        subject = f"{model}/{target}"
        replaced = Variant(model, target, standing.precision) if standing else None
        if replaced != chosen:
            try:
                offer.require_fit_to_recommend(chosen, replaced)
            except HeldBackError as error:
                yield Outcome("held back", subject, f"{wanted.precision} is not recommended. {error}")
                continue
        if not offer.options.dry_run:
            write_recommendation(offer.destination, model, target, replace(wanted, run_id=offer.run_id))
        if replaced != chosen:
            yield Outcome("recommended", subject, f"{wanted.precision}. {wanted.reason}")


def _warnings(
    offer: Offer, withdrawals: Sequence[Withdrawal], replaced: Collection[Variant]
) -> Iterator[Outcome]:
    """On what the destination goes on serving."""
    output = offer.destination.uri()
    for variant, old in offer.held.served.items():
        if variant in replaced:
            continue
        if is_withdrawn(old.pointer, old.manifest, withdrawals):
            yield Outcome(
                "warning", str(variant), f"{output} still serves a withdrawn checkpoint. Roll it back."
            )
        if fault := offer.past.fault_of(variant, old.release):
            yield Outcome("warning", str(variant), f"{fault} {output} still serves it.")
