"""What an output holds of a model, by its pointers and records. No release's files are read."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from pipeline.conversion.release.withdrawals import Withdrawal, merged, read_withdrawals, unrecorded
from pipeline.core.errors import FleetError, NotFoundError, UsageError
from pipeline.core.variants import Variant
from pipeline.core.wording import some_of
from pipeline.runtime.checkout import checked_manifest
from pipeline.runtime.current import Current, read_current, variants_in
from pipeline.runtime.manifest import Manifest, as_proven
from pipeline.runtime.recommendation import Recommendation, read_recommendation
from pipeline.runtime.retirement import Retirement, read_retirement
from pipeline.store import Store
from pipeline.zoo.names import is_chosen

MODELS_AT_ONCE = 8


@dataclass(frozen=True)
class Served:
    pointer: Current
    manifest: Manifest  # with the figures of its later validation

    @property
    def release(self) -> str:
        return self.pointer.release

    @property
    def folder(self) -> str:
        return f"{self.manifest.variant.folder}/{self.release}"


@dataclass
class Holding:
    model: str
    pointers: dict[Variant, Current] = field(default_factory=dict)
    served: dict[Variant, Served] = field(default_factory=dict)  # those whose manifest can be read too
    recommended: dict[str, Recommendation] = field(default_factory=dict)  # by target
    withdrawals: list[Withdrawal] = field(default_factory=list)  # the reinstated ones too
    recorded: list[Withdrawal] = field(default_factory=list)  # without those that only a pointer tells of
    retirement: Retirement | None = None
    # What cannot be read:
    error: str | None = None  # a record of the whole model
    variant_errors: dict[Variant, str] = field(default_factory=dict)
    target_errors: dict[str, str] = field(default_factory=dict)

    @property
    def is_retired(self) -> bool:
        is_recorded = self.retirement is not None and self.retirement.retired
        return is_recorded or any(pointer.retired for pointer in self.pointers.values())

    @property
    def in_force(self) -> list[Withdrawal]:
        return [entry for entry in self.withdrawals if not entry.reinstated]

    @property
    def errors(self) -> dict[str, str]:
        """By the folder under `models/`."""
        return {
            **({self.model: self.error} if self.error else {}),
            **{f"{self.model}/{target}": error for target, error in self.target_errors.items()},
            **{str(variant): error for variant, error in self.variant_errors.items()},
        }

    def withdrawal_of(self, served: Served) -> Withdrawal | None:
        return next((e for e in self.in_force if e.covers(served.release, served.manifest)), None)


def models_in(store: Store, only: Sequence[str] = ()) -> list[str]:
    models = store.folders("models")
    if not any(variants_in(store, model) for model in models):
        raise UsageError(
            f"{store.uri()} holds no release", "Give an output that a run or a promotion has filled."
        )
    for glob in only:
        if not any(is_chosen(model, [glob]) for model in models):
            raise UsageError(
                f"--only {glob} matches no model in {store.uri()}", f"It has {some_of(models, 10)}."
            )
    return [model for model in models if is_chosen(model, only)]


def read_holdings(store: Store, models: Sequence[str]) -> Iterator[Holding]:
    with ThreadPoolExecutor(MODELS_AT_ONCE) as pool:
        yield from pool.map(partial(read_holding, store), models)


def read_holding(store: Store, model: str) -> Holding:
    holding = Holding(model)
    for variant in variants_in(store, model):
        try:
            if pointer := read_current(store, variant, even_retired=True):
                holding.pointers[variant] = pointer
                holding.served[variant] = _served(store, variant, pointer)
        except FleetError as error:
            holding.variant_errors[variant] = str(error)
    for target in dict.fromkeys(variant.target for variant in holding.pointers):
        try:
            if recommendation := read_recommendation(store, model, target):
                holding.recommended[target] = recommendation
        except FleetError as error:
            holding.target_errors[target] = str(error)
    try:
        holding.retirement = read_retirement(store, model)
        holding.recorded = recorded = read_withdrawals(store, model)
        holding.withdrawals = merged(recorded, unrecorded(store, holding.pointers, recorded))
    except FleetError as error:
        holding.error = str(error)
    return holding


def _served(store: Store, variant: Variant, pointer: Current) -> Served:
    manifest = checked_manifest(store, f"{variant.folder}/{pointer.release}/")
    try:
        return Served(pointer, as_proven(store, pointer.release, manifest))
    except NotFoundError:
        return Served(pointer, replace(manifest, status=pointer.status))
