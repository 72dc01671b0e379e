"""What changed between two runs, and which of the changes are regressions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from rich.text import Text

from pipeline.conversion.release.withdrawals import read_withdrawals
from pipeline.core import wording
from pipeline.core.errors import FleetError
from pipeline.core.variants import Variant
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.reports.run_files import read_run, recorded_runs
from pipeline.reports.thresholds import Thresholds
from pipeline.reports.views.terminal import line
from pipeline.runtime.manifest import read_manifest
from pipeline.store import Store
from pipeline.zoo.names import is_chosen

MAX_RUNS_BACK = 30
# Below these, a difference is rounding or the clock's jitter, however large its ratio.
ERROR_NOISE = 1e-4
SIGNAL_NOISE = 0.01
LATENCY_NOISE_MS = 0.1
_STYLES = {"regressed": "bold red", "rolled back": "yellow", "changed": "cyan"}


@dataclass
class Change:
    variant: Variant
    regressions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inputs: list[str] | None = None  # those that changed; None if there is nothing to compare
    before: VariantRow | None = None
    after: VariantRow | None = None
    is_rollback: bool = False

    @property
    def is_nothing(self) -> bool:
        return not (self.regressions or self.notes or self.inputs)

    @property
    def kind(self) -> str:
        return "regressed" if self.regressions else "rolled back" if self.is_rollback else "changed"

    @property
    def cause(self) -> str:
        if self.inputs is None:
            return ""
        return f"changed: {', '.join(self.inputs)}" if self.inputs else "no input changed"


@dataclass
class Diff:
    earlier: list[str]  # run ids, newest first
    later: str
    changes: list[Change]  # regressions first
    unchanged: int
    not_compared: int  # outside the --only of one of the runs, or not reached before an interrupt

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.regressions]

    @property
    def headline(self) -> str:
        baseline = self.earlier[0]
        if len(self.earlier) > 1:
            baseline += f" (and {wording.plural(len(self.earlier) - 1, 'earlier run')}, for what it left out)"
        return f"Variants since {baseline}: {tally(self.changes, self.unchanged, self.not_compared)}."


def tally(changes: Sequence[Change], unchanged: int, not_compared: int = 0) -> str:
    counts = {kind: sum(change.kind == kind for change in changes) for kind in _STYLES}
    return wording.tally({**counts, "unchanged": unchanged, "not compared": not_compared})


def baseline_runs(store: Store, run_id: str) -> list[RunReport]:
    """The runs before this one, newest first, back to one that covered the whole zoo."""
    runs = []
    for earlier in islice((other for other in recorded_runs(store) if other < run_id), MAX_RUNS_BACK):
        runs.append(read_run(store, earlier, tables=["variants"]))
        if runs[-1].is_full:
            break
    return runs


def compare(
    earlier: Sequence[RunReport], later: RunReport, thresholds: Thresholds, store: Store | None = None
) -> Diff:
    """Each variant is compared with its row in the first of `earlier` that says anything of it.

    Only the `store` can tell that a change was a rollback, and what was served while a variant did not pass.
    """
    before: dict[Variant, VariantRow] = {}
    for position, run in enumerate(earlier):
        for variant, row in _finished(run).items():
            if not any(_covers(newer, variant) for newer in earlier[:position]):
                before.setdefault(variant, row)
    after = _finished(later)
    recovered = {each for each, row in after.items() if row.ok and each in before and not before[each].ok}
    served = _last_passes(store, recovered, earlier[0].run_id) if store and recovered else {}

    changes, unchanged, not_compared = [], 0, 0
    for variant in sorted(before.keys() | after.keys()):
        old, new = before.get(variant), after.get(variant)
        if old and new:
            last_status, old = old.status, served.get(variant, old)
            is_rollback = store is not None and _was_rolled_back(store, old, new)
            change = compare_rows(old, new, thresholds, is_rollback=is_rollback)
            if variant in served:
                change.notes.append(f"was {last_status}, now {new.status}; compared with when it last passed")
        elif old and _covers(later, variant):
            change = Change(variant, notes=["removed"])
        elif new and any(_covers(run, variant) for run in earlier):
            change = (
                Change(variant, notes=[f"added, {new.status}"]) if new.ok else _failure(new, "added, and")
            )
        else:
            not_compared += 1
            continue
        change.before, change.after = old, new
        if change.is_nothing:
            unchanged += 1
        else:
            changes.append(change)
    changes.sort(key=lambda change: not change.regressions)
    return Diff([run.run_id for run in earlier], later.run_id, changes, unchanged, not_compared)


def diff_lines(diff: Diff) -> Iterator[Text]:
    return change_lines(diff.changes, f"Run {diff.later}. {diff.headline}")


def change_lines(changes: Sequence[Change], headline: str) -> Iterator[Text]:
    for change in changes:
        cause = f"  ({change.cause})" if change.cause else ""
        kind = line(f"{change.kind:9} ", _STYLES[change.kind])
        yield Text.assemble(kind, line(str(change.variant)), line(cause, "dim"))
        yield from (line(f"  {text}") for text in (*change.regressions, *change.notes))
    if changes:
        yield line()
    yield line(headline, "bold red" if any(change.regressions for change in changes) else "bold green")


def _finished(run: RunReport) -> dict[Variant, VariantRow]:
    """Without the variants that an interrupt cut short: they failed in no stage."""
    return {row.variant: row for row in run.variants if not run.interrupted or row.ok or row.failed_stage}


def _last_passes(store: Store, variants: set[Variant], run_id: str) -> dict[Variant, VariantRow]:
    """Each one's last row that passed, before that run."""
    found: dict[Variant, VariantRow] = {}
    for earlier in islice((other for other in recorded_runs(store) if other < run_id), MAX_RUNS_BACK):
        with suppress(FleetError):
            rows = read_run(store, earlier, tables=["variants"]).variants
            found = {row.variant: row for row in rows if row.ok and row.variant in variants} | found
        if len(found) == len(variants):
            break
    return found


def _covers(run: RunReport, variant: Variant) -> bool:
    """Whether the run would have a row for the variant if its zoo had it."""
    return not run.interrupted and is_chosen(variant.model, run.only)


def _failure(row: VariantRow, history: str) -> Change:
    stage = f" in {row.failed_stage}" if row.failed_stage and row.status == "failed" else ""
    return Change(row.variant, [f"{history} {row.status}{stage}: {wording.first_line(row.error or '')}"])


def _was_rolled_back(store: Store, old: VariantRow, new: VariantRow) -> bool:
    """A run only moves forward, so an older release than the last was chosen by a rollback."""
    if not (old.release and new.release) or old.release == new.release:
        return False
    with suppress(FleetError):
        return read_manifest(store, new.release).run_id < read_manifest(store, old.release).run_id
    with suppress(FleetError):  # gc has removed one of them
        return any(old.release.endswith(entry.release) for entry in read_withdrawals(store, old.model))
    return False


def compare_rows(
    old: VariantRow, new: VariantRow, thresholds: Thresholds, *, is_rollback: bool = False
) -> Change:
    change = _failure(new, f"was {old.status}, now") if old.ok and not new.ok else Change(new.variant)
    change.before, change.after, change.is_rollback = old, new, is_rollback
    # Somebody chose to go back, and so to give up what the later release had gained.
    losses = change.notes if is_rollback else change.regressions
    if old.release and new.release and old.release != new.release:
        was, now = (release.rpartition("/")[2][:12] for release in (old.release, new.release))
        change.notes.append(f"{'back ' * is_rollback}from release {was} to {now}")
    if old.status != new.status and not change.regressions:
        unproven = (old.status, new.status) == ("validated", "built")
        (losses if unproven else change.notes).append(f"was {old.status}, now {new.status}")
    if new.deployed_error and not old.deployed_error:
        change.regressions.append(f"still deployed: {wording.first_line(new.deployed_error)}")
    if old.ok and new.ok:
        losses += _worse_figures(old, new, thresholds)
    if moved := _score_change(old, new):
        # The same release scores otherwise only on other labelled data.
        is_loss = old.ok and old.release != new.release and _scores_worse(old, new, thresholds.score)
        (losses if is_loss else change.notes).append(moved)
    if not is_rollback and (shared := [name for name in new.inputs if name in old.inputs]):
        change.inputs = [name for name in shared if old.inputs[name] != new.inputs[name]]
    return change


def _score_change(old: VariantRow, new: VariantRow) -> str | None:
    if old.task_score is None:
        return None
    was = f"{old.task_metric} {old.task_score:.4g}"
    if new.task_score is None:
        return f"{was} -> not scored" if new.ok else None
    if old.task_metric != new.task_metric:
        return f"{was} -> {new.task_metric} {new.task_score:.4g}"
    is_alike = f"{old.task_score:.4g}" == f"{new.task_score:.4g}"
    return None if is_alike else f"{was} -> {new.task_score:.4g}"


def _scores_worse(old: VariantRow, new: VariantRow, share: float) -> bool:
    if old.task_score is None or new.task_score is None or old.task_metric != new.task_metric:
        return False
    loss = (old.task_score - new.task_score) * (-1 if new.task_higher_is_better is False else 1)
    return not loss <= abs(old.task_score) * share  # a NaN is a loss


def _worse_figures(old: VariantRow, new: VariantRow, limits: Thresholds) -> Iterable[str]:
    if _grew(old.relative_error, new.relative_error, limits.error, ERROR_NOISE):
        yield f"relative error {old.relative_error:.3g} -> {new.relative_error:.3g}"
    if _grew(old.signal_error, new.signal_error, limits.signal, SIGNAL_NOISE):
        yield f"signal error {old.signal_error:.3g} -> {new.signal_error:.3g}"
    if _grew(old.kl, new.kl, limits.error, ERROR_NOISE):
        yield f"mean KL divergence {old.kl:.3g} -> {new.kl:.3g}"
    if _fell(old.cosine, new.cosine, limits.cosine):
        yield f"cosine {old.cosine:.5f} -> {new.cosine:.5f}"
    if _fell(old.top1_agreement, new.top1_agreement, limits.top1):
        yield f"top-1 agreement {old.top1_agreement:.1%} -> {new.top1_agreement:.1%}"
    if _fell(old.matched_share, new.matched_share, limits.top1):
        yield f"matched detections {old.matched_share:.1%} -> {new.matched_share:.1%}"
    if _grew(old.artifact_bytes, new.artifact_bytes, limits.size, 0):
        yield f"size {wording.size(old.artifact_bytes)} -> {wording.size(new.artifact_bytes)}"
    is_timed_again = (old.release, old.validated_on) == (new.release, new.validated_on)
    if not is_timed_again and _grew(old.latency_ms, new.latency_ms, limits.latency, LATENCY_NOISE_MS):
        moved = f" (on {old.validated_on}, then {new.validated_on})" * (old.validated_on != new.validated_on)
        yield f"latency {wording.latency(old.latency_ms)} -> {wording.latency(new.latency_ms)}{moved}"


def _grew(old: float | None, new: float | None, share: float, noise: float) -> bool:
    return old is not None and new is not None and new - old > max(old * share, noise)


def _fell(old: float | None, new: float | None, limit: float) -> bool:
    return old is not None and new is not None and old - new > limit
