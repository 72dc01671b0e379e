"""report.html: one file with its data, styles and scripts inside, which asks nothing of the network."""

import base64
import hashlib
import heapq
import json
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import StrictUndefined, Template

from pipeline.core import wording
from pipeline.reports.arrow_form import finite
from pipeline.reports.diff import Diff
from pipeline.reports.rows import LayerRow, RunReport, StageRow, VariantRow
from pipeline.reports.views import attention, headlines

WORST_LAYERS = 8
MAX_ERROR_LENGTH = 4000
_SCRIPTS = ("common.js", "detail.js", "charts.js", "grid.js", "timeline.js")


@dataclass
class StageTotals:
    ran: int = 0
    cached: int = 0
    spent_s: float = 0.0
    saved_s: float = 0.0


def render_page(report: RunReport, diff: Diff | None = None) -> bytes:
    style = _asset("page.css")
    script = "\n".join(map(_asset, _SCRIPTS))
    template = Template(
        _asset("page.html"), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = template.render(
        report=report,
        diff=diff,
        concerns=[*attention.alarms(report), *attention.problems(report), *attention.warnings(report)],
        totals=_stage_totals(report.stages),
        wording=wording,
        headlines=headlines,
        max_error_length=MAX_ERROR_LENGTH,
        # With no `<` in it, no text can end the element that holds the data.
        data=json.dumps(_data(report), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=style,
        script=script,
        policy=f"default-src 'none'; img-src data:; style-src {_allow(style)}; script-src {_allow(script)}",
    )
    return page.encode(errors="backslashreplace")


def _asset(name: str) -> str:
    return (files("pipeline.reports") / "page" / name).read_text(encoding="utf-8")


def _allow(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def _stage_totals(stages: list[StageRow]) -> list[tuple[str, StageTotals]]:
    totals: dict[str, StageTotals] = defaultdict(StageTotals)
    for row in stages:
        total = totals[row.stage]
        total.ran += row.outcome in ("ran", "failed")
        total.cached += row.outcome == "cached"
        total.spent_s += row.wall_s
        total.saved_s += row.saved_s
    return sorted(totals.items(), key=lambda item: -(item[1].spent_s + item[1].saved_s))


def _data(report: RunReport) -> dict[str, object]:
    layers: dict[tuple, list[LayerRow]] = defaultdict(list)
    for layer in report.layers:
        layers[layer.model, layer.target, layer.precision].append(layer)
    worked = (row for row in report.stages if row.outcome in ("ran", "failed") and row.started_at is not None)
    return {
        "variants": [_variant(row, layers[row.variant]) for row in report.variants],
        "stages": [_stage(row, report.started_at) for row in worked],
    }


def _variant(row: VariantRow, layers: list[LayerRow]) -> dict[str, object]:
    facts = {
        "Relative error": wording.number(row.relative_error, ".2g"),
        "Signal error": wording.number(row.signal_error, ".2g"),
        "Cosine": wording.number(row.cosine, ".5f"),
        "Mean KL divergence": wording.number(row.kl, ".2g"),
        "Perplexity (PyTorch's)": headlines.perplexities(row),
        "Tokens compared": wording.number(row.tokens_compared, ","),
        "Top-1 agreement": wording.number(row.top1_agreement, ".1%"),
        "Matched detections": wording.number(row.matched_share, ".1%"),
        "Quantized share": wording.number(row.quantized_share or None, ".0%"),
        "Size": wording.size(row.artifact_bytes),
        "Latency": wording.latency(row.latency_ms),
        "Tokens a second": wording.number(row.tokens_per_second, ",.1f"),
        "Speedup over fp32": headlines.speedup(row),
        "Calibration samples": wording.number(row.calibration_samples or None, ","),
        "Checked with": row.validation_data and f"{row.validation_data} data",
        "Ran on": row.validated_on,
        "Release": row.release,
        "Still deployed": row.deployed_error,
    }
    # A layer with no measured error, as in fp16, is of note only if it stayed in float for a reason.
    notable = (layer for layer in layers if layer.error is not None or layer.reason)
    worst = heapq.nlargest(WORST_LAYERS, notable, key=lambda each: -1 if each.error is None else each.error)
    return {
        "model": row.model,
        "target": row.target,
        "precision": row.precision,
        "status": row.status,
        "stage": row.failed_stage,
        "cause": row.error and wording.shorten(row.error, MAX_ERROR_LENGTH),
        "warnings": row.warnings,
        "error": finite(row.relative_error),
        "size": row.artifact_bytes,
        "latency": finite(row.latency_ms),
        "facts": {name: text for name, text in facts.items() if text and text != wording.ABSENT},
        "continuations": [row.continuations[at : at + 3] for at in range(0, len(row.continuations or ()), 3)],
        "layerCount": len(layers),
        "layers": list(map(_layer_cells, worst)),
    }


def _layer_cells(row: LayerRow) -> list[str | None]:
    name = f"{row.graph}: {row.layer}" if row.graph else row.layer
    figures = wording.number(row.range, ".3g"), wording.number(row.error, ".2g")
    return [name, row.op, row.dtype, *figures, row.reason]


def _stage(row: StageRow, run_started_at: float) -> dict[str, object]:
    return {
        "node": row.node or "unknown node",
        "stage": row.stage,
        "subject": row.subject,
        "start": round((row.started_at or 0) - run_started_at, 3),
        "seconds": round(row.wall_s, 3),
        "failed": row.outcome == "failed",
    }
