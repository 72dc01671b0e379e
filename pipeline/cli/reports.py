"""The commands that read reports."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pipeline.cli.parameters import BucketsFrom, Output, argument, buckets_of, flag, no_file, option
from pipeline.core.errors import UsageError
from pipeline.reports.thresholds import Thresholds
from pipeline.store import Store, open_store
from pipeline.store.folder import explained

if TYPE_CHECKING:
    from pipeline.reports.diff import Diff


def report(
    output: Output,
    run: Annotated[str | None, option("ID", "Show this run instead of the latest.")] = None,
    everything: Annotated[bool, flag("--all", "List every variant, and every error in full.")] = False,
    html: Annotated[Path | None, option("FILE", "Also write the run's web page to this file.")] = None,
    export: Annotated[
        Literal["parquet", "csv", "json", "markdown"] | None,
        typer.Option("--format", help="Print a table in this format instead of the summary."),
    ] = None,
    table: Annotated[
        Literal["variants", "stages", "layers"], typer.Option(help="The table that --format prints.")
    ] = "variants",
    history: Annotated[bool, flag("--history", "Make --format print the rows of every run.")] = False,
    zoo: BucketsFrom = None,
) -> None:
    """Print a run's summary, or one of its tables.

    Example: `convert-fleet report out --format csv --table stages`

    Exits with 0 whether or not the run passed, or with 2 if its report cannot be read.
    """
    from pipeline.reports.run_files import latest_run_id, read_history, read_report, read_run
    from pipeline.reports.table_formats import EXPORTERS
    from pipeline.reports.views.summary import print_summary

    if not export and (history or table != "variants"):
        raise UsageError("--table and --history need --format", "Add --format csv, for example.")
    if history and run:
        raise UsageError("--history takes every run, and --run names one", "Give only one of the two.")
    if export == "parquet" and sys.stdout.isatty():
        raise UsageError("Parquet is binary, and stdout is a terminal", "Add `> report.parquet`.")
    buckets = buckets_of(zoo)
    store = open_store(output, buckets)
    run = run or latest_run_id(store)
    if html:
        from pipeline.reports.record import page_of

        page = page_of(store, read_run(store, run))
        with explained(html):
            html.write_bytes(page)
        typer.echo(f"Wrote {html}", err=True)
    if export:
        if history:
            rows = read_history(output, table=table, buckets=buckets)
        else:
            rows = read_report(output, run, table=table, buckets=buckets)
        typer.echo(EXPORTERS[export](rows), nl=False)
    else:
        print_summary(read_run(store, run, tables=["variants", "stages"]), output, everything=everything)


def _growth(figure: str) -> Any:
    return option("SHARE", f"The share by which {figure} may grow.", min=0)


def diff(
    output: Output,
    run_a: Annotated[
        str | None, argument("RUN_A", "The earlier run, by default the last but one. Or a second output.")
    ] = None,
    run_b: Annotated[str | None, argument("RUN_B", "The later run. By default, the latest.")] = None,
    score: Annotated[
        float, option("SHARE", "The share by which the task score may get worse.", min=0)
    ] = Thresholds.score,
    error: Annotated[float, _growth("the relative error or the KL divergence")] = Thresholds.error,
    signal: Annotated[float, _growth("the signal error")] = Thresholds.signal,
    size: Annotated[float, _growth("the size of what is deployed")] = Thresholds.size,
    latency: Annotated[float, _growth("latency")] = Thresholds.latency,
    cosine: Annotated[float, option("DROP", "How far the cosine may fall.", min=0)] = Thresholds.cosine,
    top1: Annotated[
        float, option("DROP", "How far top-1 agreement, or the matched share, may fall.", min=0)
    ] = Thresholds.top1,
    zoo: BucketsFrom = None,
) -> None:
    """Compare two runs or two outputs, and name what got worse.

    A regression is a variant that no longer passes, or that became less accurate, larger or slower than the
    options allow. For example, `convert-fleet diff out --latency 0.5` lets a model get 50% slower.
    `convert-fleet diff production staging` compares current releases: what promoting would change.

    Exits with 0 if nothing regressed, with 1 if something did, and with 2 if there is nothing to compare.
    """
    from pipeline.reports.diff import change_lines, diff_lines
    from pipeline.reports.views.terminal import show

    buckets = buckets_of(zoo)
    store = open_store(output, buckets)
    limits = Thresholds(
        score=score, error=error, signal=signal, size=size, latency=latency, cosine=cosine, top1=top1
    )
    if run_a and _names_an_output(store, run_a):
        from pipeline.operations.outputs.comparison import compare_outputs

        if run_b:
            raise UsageError(
                f"{run_a} is an output, so {run_b} is one name too many", "Give two outputs or two runs."
            )
        changes, headline = compare_outputs(store, open_store(no_file(run_a), buckets), limits)
        show(change_lines(changes, headline))
    else:
        of_runs = _compare_runs(store, run_a, run_b, limits)
        changes = of_runs.changes
        show(diff_lines(of_runs))
    raise typer.Exit(int(any(change.regressions for change in changes)))


def _names_an_output(store: Store, name: str) -> bool:
    runs = store.folders("runs")
    return name not in runs and ("/" in name or Path(name).exists() or not runs)


def _compare_runs(store: Store, run_a: str | None, run_b: str | None, limits: Thresholds) -> "Diff":
    from pipeline.reports.diff import baseline_runs, compare
    from pipeline.reports.run_files import read_run

    later = read_run(store, run_b, tables=["variants"])
    earlier = [read_run(store, run_a, tables=["variants"])] if run_a else baseline_runs(store, later.run_id)
    if not earlier:
        raise UsageError(
            f"{store.uri()} has only one run, so there is nothing to compare", "Run the zoo again."
        )
    if earlier[0].run_id == later.run_id:
        raise UsageError(
            f"Run {later.run_id} would be compared with itself",
            "RUN_A is the earlier run. Name none to compare the last two.",
        )
    return compare(earlier, later, limits, store)
