"""The commands that read reports."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pipeline.core.errors import UsageError
from pipeline.reports.thresholds import Thresholds

Output = Annotated[str, typer.Argument(help="A zoo's output: a folder or s3:// prefix.", show_default=False)]
TableFormat = Literal["parquet", "csv", "json", "markdown"]


def report(
    output: Output,
    run: Annotated[str | None, typer.Option(metavar="ID", help="A run other than the latest.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every variant, and errors in full.")
    ] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the run's page here.")] = None,
    export: Annotated[
        TableFormat | None, typer.Option("--format", help="Print a table in place of the summary.")
    ] = None,
    table: Annotated[
        Literal["variants", "stages", "layers"], typer.Option(help="The table for --format.")
    ] = "variants",
    history: Annotated[bool, typer.Option("--history", help="With --format: the rows of every run.")] = False,
) -> None:
    """Print the summary of a run, or one of its tables."""
    from pipeline.reports.export import EXPORTERS
    from pipeline.reports.run_files import latest_run_id, read_history, read_report, read_run
    from pipeline.reports.views.summary import print_summary
    from pipeline.store import open_store

    if not export and (history or table != "variants"):
        raise UsageError(
            "--table and --history choose what --format prints", "Add --format csv, for example."
        )
    if history and run:
        raise UsageError("--history takes every run, and --run names one", "Give only one of the two.")
    if export == "parquet" and sys.stdout.isatty():
        raise UsageError("Parquet is binary, and stdout is a terminal", "Add `> report.parquet`.")
    store = open_store(output)
    run = run or latest_run_id(store)
    if html:
        from pipeline.reports.record import page_of
        from pipeline.store.folder import explained

        page = page_of(store, read_run(store, run))
        with explained(html):
            html.write_bytes(page)
        typer.echo(f"Wrote {html}", err=True)
    if export:
        rows = read_history(output, table=table) if history else read_report(output, run, table=table)
        typer.echo(EXPORTERS[export](rows), nl=False)
    else:
        print_summary(read_run(store, run, with_layers=False), everything=everything)


def _threshold(meaning: str) -> Any:
    return typer.Option(min=0, help=meaning)


def diff(
    output: Output,
    run_a: Annotated[
        str | None, typer.Argument(help="The earlier run. Default: the one before RUN_B.")
    ] = None,
    run_b: Annotated[str | None, typer.Argument(help="The later run. Default: the latest.")] = None,
    error: Annotated[float, _threshold("The share by which the relative error may grow.")] = Thresholds.error,
    signal: Annotated[float, _threshold("The share by which the signal error may grow.")] = Thresholds.signal,
    size: Annotated[float, _threshold("The share by which the artifact may grow.")] = Thresholds.size,
    latency: Annotated[float, _threshold("The share by which latency may grow.")] = Thresholds.latency,
    cosine: Annotated[float, _threshold("How far the cosine may fall.")] = Thresholds.cosine,
    top1: Annotated[float, _threshold("How far top-1 agreement may fall.")] = Thresholds.top1,
) -> None:
    """Compare two runs. Exit 1 on a new failure, or a regression in accuracy, size or latency."""
    from pipeline.reports.diff import baseline_runs, compare, diff_lines
    from pipeline.reports.run_files import read_run
    from pipeline.reports.views.terminal import show
    from pipeline.store import open_store

    store = open_store(output)
    later = read_run(store, run_b, with_layers=False)
    earlier = [read_run(store, run_a, with_layers=False)] if run_a else baseline_runs(store, later.run_id)
    if not earlier:
        raise UsageError(
            f"{output} has no run before {later.run_id} to compare it with", "Run the zoo again."
        )
    if earlier[0].run_id == later.run_id:
        raise UsageError(
            f"Run {later.run_id} would be compared with itself",
            "RUN_A is the earlier run. Name none to compare the last two.",
        )
    changes = compare(
        earlier,
        later,
        Thresholds(error=error, signal=signal, size=size, latency=latency, cosine=cosine, top1=top1),
    )
    show(diff_lines(changes))
    raise typer.Exit(1 if changes.regressions else 0)


COMMANDS = [report, diff]
