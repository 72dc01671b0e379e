"""What changed between two runs, and which of the changes are regressions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from rich.text import Text

from pipeline.core import wording
from pipeline.core.variants import Variant
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.reports.run_files import read_run, recorded_runs
from pipeline.reports.thresholds import Thresholds
from pipeline.reports.views.terminal import line
from pipeline.store import Store
from pipeline.zoo.names import is_chosen

MAX_RUNS_BACK = 30
# Below these, a difference is rounding or the clock's jitter, however large its ratio.
ERROR_NOISE = 1e-4
SIGNAL_NOISE = 0.01
LATENCY_NOISE_MS = 0.1


@dataclass
class Change:
    variant: Variant
    regressions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inputs: list[str] | None = None  # those that changed; None if there is nothing to compare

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
        regressed = len(self.regressions)
        others = {"changed": len(self.changes) - regressed, "unchanged": self.unchanged}
        counts = wording.tally({"regressed": regressed, **others, "not compared": self.not_compared})
        return f"Variants since {baseline}: {counts}."


def baseline_runs(store: Store, run_id: str) -> list[RunReport]:
    """The runs before this one, newest first, back to one that covered the whole zoo."""
    runs = []
    for earlier in islice((other for other in recorded_runs(store) if other < run_id), MAX_RUNS_BACK):
        runs.append(read_run(store, earlier, tables=["variants"]))
        if runs[-1].is_full:
            break
    return runs


def compare(earlier: Sequence[RunReport], later: RunReport, thresholds: Thresholds) -> Diff:
    """Each variant is compared with its row in the first of `earlier` that says anything of it."""
    before: dict[Variant, VariantRow] = {}
    for position, run in enumerate(earlier):
        for variant, row in _finished(run).items():
            if not any(_covers(newer, variant) for newer in earlier[:position]):
                before.setdefault(variant, row)
    after = _finished(later)

    changes, unchanged, not_compared = [], 0, 0
    for variant in sorted(before.keys() | after.keys()):
        old, new = before.get(variant), after.get(variant)
        if old and new:
            change = _change(old, new, thresholds)
        elif old and _covers(later, variant):
            change = Change(variant, notes=["removed"])
        elif new and any(_covers(run, variant) for run in earlier):
            change = (
                Change(variant, notes=[f"added, {new.status}"]) if new.ok else _failure(new, "added, and")
            )
        else:
            not_compared += 1
            continue
        if change.regressions or change.notes or change.inputs:
            changes.append(change)
        else:
            unchanged += 1
    changes.sort(key=lambda change: not change.regressions)
    return Diff([run.run_id for run in earlier], later.run_id, changes, unchanged, not_compared)


def diff_lines(diff: Diff) -> Iterator[Text]:
    for change in diff.changes:
        kind = line("regressed ", "bold red") if change.regressions else line("changed   ", "cyan")
        cause = f"  ({change.cause})" if change.cause else ""
        yield Text.assemble(kind, line(str(change.variant)), line(cause, "dim"))
        yield from (line(f"  {text}") for text in (*change.regressions, *change.notes))
    if diff.changes:
        yield line()
    yield line(f"Run {diff.later}. {diff.headline}", "bold red" if diff.regressions else "bold green")


def _finished(run: RunReport) -> dict[Variant, VariantRow]:
    """Without the variants that an interrupt cut short: they failed in no stage."""
    return {row.variant: row for row in run.variants if not run.interrupted or row.ok or row.failed_stage}


def _covers(run: RunReport, variant: Variant) -> bool:
    """Whether the run would have a row for the variant if its zoo had it."""
    return not run.interrupted and is_chosen(variant.model, run.only)


def _failure(row: VariantRow, history: str) -> Change:
    stage = f" in {row.failed_stage}" if row.failed_stage and row.status == "failed" else ""
    return Change(row.variant, [f"{history} {row.status}{stage}: {wording.first_line(row.error or '')}"])


def _change(old: VariantRow, new: VariantRow, thresholds: Thresholds) -> Change:
    if old.ok and not new.ok:
        change = _failure(new, f"was {old.status}, now")
    else:
        change = Change(new.variant)
        if old.status != new.status:
            unproven = (old.status, new.status) == ("validated", "built")
            (change.regressions if unproven else change.notes).append(f"was {old.status}, now {new.status}")
    if new.deployed_error and not old.deployed_error:
        change.regressions.append(f"still deployed: {wording.first_line(new.deployed_error)}")
    if old.ok and new.ok:
        change.regressions += _worse_figures(old, new, thresholds)
        if old.release != new.release:
            change.notes.append("a different release is now current")
    if shared := [name for name in new.inputs if name in old.inputs]:
        change.inputs = [name for name in shared if old.inputs[name] != new.inputs[name]]
    return change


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
