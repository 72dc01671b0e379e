"""What the page's scripts draw, as JSON."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from pipeline.core import wording
from pipeline.reports.arrow_form import finite
from pipeline.reports.diff import Diff
from pipeline.reports.rows import LayerRow, RunReport, StageRow, VariantRow
from pipeline.reports.views import figures, history, logs

WORST_LAYERS = 8
MAX_ERROR_LENGTH = 4000


@dataclass
class Surroundings:
    """What a page shows from outside its run's tables."""

    output: str = ""  # its full path or URI
    diff: Diff | None = None
    earlier: history.Runs = field(default_factory=dict)
    tails: dict[str, str] = field(default_factory=dict)  # by a log's path in the run's folder


def page_data(report: RunReport, around: Surroundings) -> dict[str, object]:
    layers: dict[tuple, list[LayerRow]] = defaultdict(list)
    for layer in report.layers:
        layers[layer.model, layer.target, layer.precision].append(layer)
    runs = {**around.earlier, report.run_id: report.variants}
    spells = history.spells(runs)
    worked = (row for row in report.stages if row.outcome in ("ran", "failed") and row.started_at is not None)
    return {
        "output": around.output.rstrip("/"),
        "runs": list(runs),
        "historyColumns": history.COLUMNS,
        "variants": [_variant(row, layers[row.variant], spells[row.variant]) for row in report.variants],
        "stages": [_stage(row, report.started_at) for row in worked],
        "logs": [
            [row.model, row.target, row.precision, row.log] for row in report.stages if logs.is_log(row.log)
        ],
        "tails": around.tails,
    }


def _variant(row: VariantRow, layers: list[LayerRow], spells: list[history.Spell]) -> dict[str, object]:
    # A layer with no measured error, as in fp16, is of note only if it stayed in float for a reason.
    notable = (layer for layer in layers if layer.error is not None or layer.reason)
    worst = heapq.nlargest(WORST_LAYERS, notable, key=lambda each: -1 if each.error is None else each.error)
    return {
        "model": row.model,
        "target": row.target,
        "precision": row.precision,
        "status": row.status,
        "stage": row.failed_stage,
        "cause": wording.shorten(logs.cause_of(row) or "", MAX_ERROR_LENGTH),
        "deployed": row.deployed_error,
        "warnings": row.warnings,
        "recommended": bool(row.recommended),
        "reason": row.recommended_reason,
        "release": row.release,
        "log": logs.log_of(row),
        "error": finite(row.relative_error),
        "drop": finite(row.task_drop),
        "size": row.artifact_bytes,
        "latency": finite(row.latency_ms),
        "facts": figures.facts(row),
        "limits": figures.limits(row),
        "continuations": [row.continuations[at : at + 3] for at in range(0, len(row.continuations or ()), 3)],
        "layerCount": len(layers),
        "layers": list(map(_layer_cells, worst)),
        "history": [list(vars(spell).values()) for spell in spells],  # names would double the page's size
    }


def _layer_cells(row: LayerRow) -> list[str | None]:
    name = f"{row.graph}: {row.layer}" if row.graph else row.layer
    numbers = wording.number(row.range, ".3g"), wording.number(row.error, ".2g")
    return [name, row.op, row.dtype, *numbers, row.reason]


def _stage(row: StageRow, run_started_at: float) -> dict[str, object]:
    return {
        "node": row.node or "unknown node",
        "stage": row.stage,
        "subject": row.subject,
        "start": round((row.started_at or 0) - run_started_at, 3),
        "seconds": round(row.wall_s, 3),
        "failed": row.outcome == "failed",
    }
