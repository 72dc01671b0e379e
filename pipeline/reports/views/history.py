"""What each variant was in the runs up to this one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pipeline.core import wording
from pipeline.core.errors import FleetError
from pipeline.core.variants import Variant
from pipeline.reports.arrow_form import finite, to_rows
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.reports.run_files import read_table
from pipeline.reports.views import figures, headlines
from pipeline.store import Store

MAX_RUNS = 30
MAX_ROWS = 30_000  # a very large zoo gets fewer runs, so that its page stays quick
COLUMNS = ("Checkpoint", "Score", "Reference", "Error", "Size", "Latency", "Speedup", "Release")

Runs = Mapping[str, Sequence[VariantRow]]  # by run id, oldest first


@dataclass
class Spell:
    """Runs in a row in which a variant stayed the same."""

    runs: list[int]  # their positions
    status: str
    recommended: bool
    cells: list[str]  # one for each of COLUMNS
    metric: str | None
    score: float | None
    error: float | None


def read_earlier(store: Store, report: RunReport) -> Runs:
    """A run that has no report, or a damaged one, is left out."""
    count = max(2, min(MAX_RUNS, MAX_ROWS // max(1, len(report.variants)))) - 1
    run_ids = [run_id for run_id in store.folders("runs") if run_id < report.run_id][-count:]

    def read(run_id: str) -> list[VariantRow]:
        try:
            return to_rows("variants", read_table(store, run_id, "variants"))
        except FleetError:
            return []

    with ThreadPoolExecutor(8) as pool:
        return {run_id: rows for run_id, rows in zip(run_ids, pool.map(read, run_ids), strict=True) if rows}


def spells(runs: Runs) -> dict[Variant, list[Spell]]:
    found: dict[Variant, list[Spell]] = defaultdict(list)
    for position, rows in enumerate(runs.values()):
        for row in rows:
            if row.status == "failed" and not row.failed_stage:  # an interrupt cut it short
                continue
            known, state = found[row.variant], (row.status, row.recommended, _cells(row), row.task_metric)
            last = known[-1] if known else None
            if last and (last.status, last.recommended, last.cells, last.metric) == state:
                last.runs.append(position)
            else:
                known.append(Spell([position], *state, finite(_score(row)), finite(_error(row))))
    return found


def _score(row: VariantRow) -> float | None:
    """A checkpoint that was refused for its score has only its own, and that is the dip to show."""
    return row.reference_score if row.task_score is None and row.failed_stage == "score" else row.task_score


def _error(row: VariantRow) -> float | None:
    return row.kl if row.relative_error is None else row.relative_error


def _cells(row: VariantRow) -> list[str]:
    return [
        row.checkpoint or wording.ABSENT,
        headlines.score(row.task_score),
        headlines.score(row.reference_score),
        wording.number(_error(row), ".2g"),
        wording.size(row.artifact_bytes),
        wording.latency(row.latency_ms),
        headlines.speedup(row),
        figures.release_id(row.release),
    ]
