"""Recording a run: its tables and its page."""

from contextlib import suppress

from pipeline.core.errors import FleetError
from pipeline.reports.diff import baseline_runs, compare
from pipeline.reports.rows import RunReport
from pipeline.reports.run_files import run_folder, write_run
from pipeline.reports.thresholds import Thresholds
from pipeline.reports.views.history import read_earlier
from pipeline.reports.views.html import render_page
from pipeline.reports.views.logs import read_tails
from pipeline.reports.views.page_data import Surroundings
from pipeline.store import Store

MAX_INTERRUPTED_ROWS = 20_000  # an interrupted run has 3 s in all, which a larger page would use up


def record_run(store: Store, report: RunReport) -> None:
    """The tables go first: an interrupted run may be killed soon, and the page can be made from them."""
    write_run(store, report)
    rows = len(report.variants) + len(report.stages) + len(report.layers)
    if not report.interrupted or rows <= MAX_INTERRUPTED_ROWS:
        page = page_of(store, report, in_haste=report.interrupted)
        store.write(f"{run_folder(report.run_id)}/report.html", page)


def page_of(store: Store, report: RunReport, *, in_haste: bool = False) -> bytes:
    """The run's page, with what can be read of its logs and of the runs before. In haste, nothing is read."""
    around = Surroundings(store.uri())
    if not in_haste:
        around.tails = read_tails(store, report)
        with suppress(FleetError):
            around.earlier = read_earlier(store, report)
            if not report.interrupted and (baseline := baseline_runs(store, report.run_id)):
                around.diff = compare(baseline, report, Thresholds(), store)
    return render_page(report, around)
