"""The commands that read reports."""

from typing import Annotated

import typer

Output = Annotated[str, typer.Argument(help="A zoo's output: a folder or s3:// prefix.", show_default=False)]


def report(
    output: Output,
    run: Annotated[str | None, typer.Option(metavar="ID", help="A run other than the latest.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every variant, and errors in full.")
    ] = False,
) -> None:
    """Print the summary of a run."""
    from pipeline.reports.files import read_run
    from pipeline.reports.summary import print_summary
    from pipeline.store import open_store

    print_summary(read_run(open_store(output), run, with_layers=False), everything=everything)


COMMANDS = [report]
