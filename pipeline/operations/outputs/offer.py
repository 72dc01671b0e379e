"""What promoting a model would do to each of its variants. Nothing here writes."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.conversion.release.withdrawals import Withdrawal, same_checkpoint, withdraw
from pipeline.core import wording
from pipeline.core.errors import FleetError
from pipeline.core.variants import Variant
from pipeline.operations.outputs import objections
from pipeline.operations.outputs.copying import later_validation, missing_files
from pipeline.operations.outputs.holdings import Holding, Served
from pipeline.reports.past_runs import PastRuns
from pipeline.runtime.current import Current, current_path
from pipeline.runtime.manifest import read_manifests
from pipeline.store import Store

Arrival = Literal["promoted", "rolled back", "updated", "unchanged"]


class HeldBackError(FleetError):
    pass


@dataclass(frozen=True)
class Options:
    dry_run: bool = False
    accept_breaking: bool = False
    accept_downgrade: bool = False


@dataclass(frozen=True)
class Delivery:
    """What the destination lacks of one release."""

    new: Served
    kind: Arrival
    news: str
    files: Sequence[str]
    validation: bytes | None
    pointer: Current | None  # None if it stays as it is
    withdrawals: Sequence[Withdrawal] = ()

    @property
    def text(self) -> str:
        size = sum(file.size for name, file in self.new.manifest.files.items() if name in self.files)
        sent = f" {wording.plural(len(self.files), 'file')}, {wording.size(size)}." if self.files else ""
        return f"Release {self.new.release[:12]} {self.news}{sent}"


@dataclass(frozen=True)
class Offer:
    source: Store
    destination: Store
    offered: Holding
    held: Holding
    past: PastRuns  # of the source
    run_id: str  # the promotion's, in the destination
    options: Options

    def has_left_the_zoo(self, new: Served) -> bool:
        """One that the destination serves already is still followed: it may have been rolled back."""
        is_news = new.manifest.variant not in self.held.pointers
        return is_news and self.past.has_left(new.pointer, new.manifest)

    def delivery(self, new: Served) -> Delivery:
        """Raises HeldBackError if the release may not become current."""
        variant = new.manifest.variant
        before, old = self.held.pointers.get(variant), self.held.served.get(variant)
        if before is None and variant in self.held.variant_errors:
            raise FleetError(
                f"{self.destination.uri(current_path(variant))} cannot be read, so it was left as it is",
                "Mend it with `convert-fleet rollback --release`, or delete it.",
            )
        if before and before.release == new.release:
            return self._update(before, new)
        is_rollback = old is not None and objections.is_rollback(old, new, self.offered)
        self._require_fit(new)
        if old:
            self._require_compatible(old, new)
            if not is_rollback:
                self._require_no_downgrade(old, new)
        pointer = Current(new.release, new.pointer.status, new.pointer.inputs, self.run_id)
        pointer, withdrawals = replace(pointer.after(before), promoted_from=self.source.uri()), []
        if old and is_rollback and self.offered.withdrawal_of(old):
            pointer = replace(pointer, rolled_back=True)
            manifests = {each.release: each.manifest for each in (old, new)}
            withdrawals = withdraw(variant, [old.release], pointer, manifests)
        return Delivery(
            new,
            "rolled back" if is_rollback else "promoted",
            f"({pointer.status}) " + (f"replaces {before.release[:12]}." if before else "is new here."),
            missing_files(self.destination, new, is_current=False),
            later_validation(self.source, self.destination, new),
            pointer,
            withdrawals,
        )

    def withdrawals_to_carry(self) -> list[Withdrawal]:
        """Those of releases that the destination has, so that its own rollbacks never go to one."""
        known = {entry.release for entry in self.held.withdrawals}
        if not (entries := [entry for entry in self.offered.in_force if entry.release not in known]):
            return []
        releases = [each for v in self.held.pointers for each in read_manifests(self.destination, v).items()]
        return [entry for entry in entries if any(entry.covers(*each) for each in releases)]

    def require_fit_to_recommend(self, chosen: Variant, replaced: Variant | None) -> None:
        """Those who load the target's folder get one variant's release in place of the other's."""
        new = self.offered.served[chosen]
        self._require_fit(new)
        if not (replaced and (old := self.held.served.get(replaced))):
            return
        self._require_compatible(old, new)
        is_unfit = any(each.withdrawal_of(old) for each in (self.offered, self.held))
        is_unfit = is_unfit or bool(self.past.fault_of(replaced, old.release))
        if not (is_unfit or same_checkpoint(old.manifest, new.manifest)):
            self._require_no_downgrade(old, new)

    def _require_compatible(self, old: Served, new: Served) -> None:
        if not self.options.accept_breaking and (breaks := objections.breaks(old.manifest, new.manifest)):
            raise HeldBackError(
                f"It would break the callers of release {old.release[:12]}: {'; '.join(breaks)}",
                "If they are ready for that, give --accept-breaking.",
            )

    def _update(self, before: Current, new: Served) -> Delivery:
        files = missing_files(self.destination, new, is_current=True)
        validation, pointer = later_validation(self.source, self.destination, new), None
        if (before.status, new.pointer.status) == ("built", "validated"):
            pointer = replace(before, status="validated", run_id=self.run_id).after(before)
        news = "is current already." + " It has been validated since." * bool(validation or pointer)
        news += " What was damaged or missing is replaced:" * bool(files)
        kind: Arrival = "updated" if files or validation or pointer else "unchanged"
        return Delivery(new, kind, news, files, validation, pointer)

    def _require_fit(self, new: Served) -> None:
        variant = new.manifest.variant
        for output, entry in (
            (self.source.uri(), self.offered.withdrawal_of(new)),
            (self.destination.uri(), objections.holds_back(self.held, self.offered, new)),
        ):
            if entry:
                allow = shlex.join([output, variant.model, "--release", entry.release[:12]])
                raise HeldBackError(
                    f"It was withdrawn by a rollback of {entry.target}/{entry.precision} in {output}",
                    f"Promote another checkpoint, or allow this one with `convert-fleet reinstate {allow}`.",
                )
        if fault := self.past.fault_of(variant, new.release):
            raise HeldBackError(
                fault, f"Roll it back in {self.source.uri()}, or mend the cause and run again."
            )

    def _require_no_downgrade(self, old: Served, new: Served) -> None:
        if not self.options.accept_downgrade and (downgrades := "; ".join(objections.downgrades(old, new))):
            raise HeldBackError(
                f"It would be a step back from release {old.release[:12]}: {downgrades}",
                "Check which output is FROM. If you mean it, give --accept-downgrade.",
            )
