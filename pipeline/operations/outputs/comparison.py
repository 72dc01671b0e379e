"""What would change if one output served the current releases of another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.conversion.release.withdrawals import same_checkpoint
from pipeline.core.errors import UsageError
from pipeline.core.variants import Variant
from pipeline.operations.outputs import objections
from pipeline.operations.outputs.holdings import Holding, Served, models_in, read_holdings
from pipeline.reports.diff import Change, compare_rows, tally
from pipeline.reports.past_runs import PastRuns
from pipeline.reports.release_row import release_row
from pipeline.reports.rows import VariantRow
from pipeline.reports.thresholds import Thresholds
from pipeline.store import Store


class Comparison(NamedTuple):
    changes: list[Change]  # regressions first
    headline: str


def compare_outputs(first: Store, second: Store, thresholds: Thresholds) -> Comparison:
    models, past = sorted({*models_in(first), *models_in(second)}), PastRuns(second)
    compared: list[Change] = []
    for before, after in zip(read_holdings(first, models), read_holdings(second, models), strict=True):
        if errors := [*before.errors.values(), *after.errors.values()]:
            raise UsageError(f"{before.model} cannot be compared. {errors[0]}")
        pair = _Pair(first.uri(), second.uri(), before, after, past, thresholds)
        compared += map(pair.change_of, sorted(before.served.keys() | after.served.keys()))
    changes = sorted(
        (each for each in compared if not each.is_nothing), key=lambda each: not each.regressions
    )
    counts = tally(changes, len(compared) - len(changes))
    return Comparison(changes, f"Variants from {first.uri()} to {second.uri()}: {counts}.")


@dataclass(frozen=True)
class _Pair:
    """One model in both outputs."""

    first: str
    second: str
    before: Holding
    after: Holding
    past: PastRuns  # of the second
    thresholds: Thresholds

    def change_of(self, variant: Variant) -> Change:
        old, new = self.before.served.get(variant), self.after.served.get(variant)
        if not (old and new):
            change = Change(variant, notes=[f"only in {self.first if old else self.second}"])
        elif old.release == new.release:
            change = compare_rows(_row(old), _row(new), self.thresholds)
        else:
            change = self._between(old, new)
        if self.before.is_retired != self.after.is_retired:
            change.notes.append(f"retired in {self.first if self.before.is_retired else self.second}")
        if old and new:
            change.notes += self._recommendation(variant)
        if new and not self.after.is_retired:
            change.regressions += self._faults(old, new)
        return change

    def _between(self, old: Served, new: Served) -> Change:
        is_rollback = objections.is_rollback(old, new, self.after)
        change = compare_rows(_row(old), _row(new), self.thresholds, is_rollback=is_rollback)
        change.regressions += (
            f"breaks callers: {text}" for text in objections.breaks(old.manifest, new.manifest)
        )
        is_alike = same_checkpoint(old.manifest, new.manifest)
        change.notes.append("of the same checkpoint" if is_alike else "of another checkpoint")
        if new.manifest.run_id < old.manifest.run_id and not is_rollback:
            change.notes.append(f"the release in {self.second} is the older one")
        if _scores_differ_in_basis(old, new):
            change.notes.append("the two were scored on different labelled data")
        return change

    def _recommendation(self, variant: Variant) -> Iterator[str]:
        was, now = (side.recommended.get(variant.target) for side in (self.before, self.after))
        if was and now and was.precision != now.precision == variant.precision:
            yield f"recommended in place of {was.precision}"

    def _faults(self, old: Served | None, new: Served) -> Iterator[str]:
        is_other = old is None or old.release != new.release
        if is_other and objections.holds_back(self.before, self.after, new):
            yield f"its checkpoint was rolled back in {self.first}"
        if self.after.withdrawal_of(new):
            yield f"its checkpoint was rolled back in {self.second}, in another variant"
        if fault := self.past.fault_of(new.manifest.variant, new.release):
            yield fault


def _row(served: Served) -> VariantRow:
    return release_row(served.release, served.manifest)


def _scores_differ_in_basis(old: Served, new: Served) -> bool:
    was, now = old.manifest.quality, new.manifest.quality
    return bool(was and now and was.basis != now.basis)
