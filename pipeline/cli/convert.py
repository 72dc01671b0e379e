"""The commands that work through a zoo."""

import json
import os
import sys
from typing import Annotated

import typer

ZooFile = Annotated[str, typer.Argument(help="The zoo's YAML file.", show_default=False)]
Output = Annotated[
    str | None, typer.Option(metavar="URI", help="A folder or s3:// prefix, in place of the zoo's.")
]
Only = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only the models so named. Repeatable.")]
Address = Annotated[
    str | None,
    typer.Option(metavar="ADDR", help="The Ray cluster to join. Default: RAY_ADDRESS, else a private Ray."),
]


def plan(
    zoo: ZooFile,
    output: Output = None,
    only: Only = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what would run, what is cached, and why. Writes nothing."""
    from pipeline import api
    from pipeline.cli.plan_text import plan_lines

    loaded = api.load_zoo(zoo)
    for warning in loaded.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    planned = api.plan(loaded, output=output, only=only or ())
    print(json.dumps(planned.to_json(), indent=2) if as_json else "\n".join(plan_lines(planned)))


def run(
    zoo: ZooFile,
    address: Address = None,
    output: Output = None,
    only: Only = None,
    force: Annotated[bool, typer.Option("--force", help="Ignore the cache, and publish anew.")] = False,
    accept_breaking: Annotated[
        bool,
        typer.Option(
            "--accept-breaking", help="Publish inputs and outputs that would break current callers."
        ),
    ] = False,
) -> None:
    """Convert the zoo's models, and publish those that pass."""
    from pipeline import api
    from pipeline.reports.views.summary import print_summary

    report = api.run(
        zoo, address=address, output=output, only=only or (), force=force, accept_breaking=accept_breaking
    )
    print_summary(report)
    if report.interrupted:  # a normal exit would wait for threads that are still retrying a request
        sys.stdout.flush()
        os._exit(report.exit_code)
    raise typer.Exit(report.exit_code)


COMMANDS = [plan, run]
