"""report.html: one file with its data, styles and scripts inside, which asks nothing of the network."""

import base64
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import StrictUndefined, Template

from pipeline.core import wording
from pipeline.reports.rows import RunReport, StageRow
from pipeline.reports.run_files import run_folder
from pipeline.reports.views import attention, figures, headlines
from pipeline.reports.views.page_data import MAX_ERROR_LENGTH, Surroundings, page_data

_SCRIPTS = ("common", "address", "files", "history", "detail", "charts", "grid", "timeline", "start")


@dataclass
class StageTotals:
    ran: int = 0
    cached: int = 0
    spent_s: float = 0.0
    saved_s: float = 0.0


def render_page(report: RunReport, around: Surroundings) -> bytes:
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    template = Template(
        _asset("page.html"), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    data = json.dumps(page_data(report, around), separators=(",", ":"), allow_nan=False)
    page = template.render(
        report=report,
        output=around.output.rstrip("/"),
        folder=run_folder(report.run_id),
        diff=around.diff,
        concerns=[*attention.alarms(report), *attention.problems(report), *attention.warnings(report)],
        recommended=sum(bool(row.recommended) for row in report.variants),
        totals=_stage_totals(report.stages),
        wording=wording,
        headlines=headlines,
        figures=figures,
        max_error_length=MAX_ERROR_LENGTH,
        # With no `<` in it, no text can end the element that holds the data.
        data=data.replace("<", "\\u003c"),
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
