"""Recording a run: its tables and its page."""

from pipeline.core.errors import FleetError
from pipeline.reports.diff import baseline_runs, compare
from pipeline.reports.rows import RunReport
from pipeline.reports.run_files import run_folder, write_run
from pipeline.reports.thresholds import Thresholds
from pipeline.reports.views.html import render_page
from pipeline.store import Store

MAX_INTERRUPTED_ROWS = 20_000  # an interrupted run has 3 s in all, which a larger page would use up


def record_run(store: Store, report: RunReport) -> None:
    """The tables go first: an interrupted run may be killed soon, and the page can be made from them."""
    write_run(store, report)
    rows = len(report.variants) + len(report.stages) + len(report.layers)
    if not report.interrupted or rows <= MAX_INTERRUPTED_ROWS:
        store.write(f"{run_folder(report.run_id)}/report.html", page_of(store, report))


def page_of(store: Store, report: RunReport) -> bytes:
    """The run's page, with what changed since the run before if that one can be read."""
    try:
        earlier = [] if report.interrupted else baseline_runs(store, report.run_id)
    except FleetError:
        earlier = []
    return render_page(report, compare(earlier, report, Thresholds()) if earlier else None)
