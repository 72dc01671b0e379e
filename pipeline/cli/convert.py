"""The commands that work through a zoo."""

import json
import os
import sys
from typing import Annotated

import typer

from pipeline.cli.parameters import AcceptBreaking, Address, Force, ZooFile, flag, option

OtherOutput = Annotated[str | None, option("URI", "Use this folder or s3:// prefix as the output.")]
Only = Annotated[
    list[str] | None,
    option("GLOB", "Take only the models whose names match. It can be given several times."),
]


def plan(
    zoo: ZooFile,
    output: OtherOutput = None,
    only: Only = None,
    everything: Annotated[bool, flag("--all", "List every stage, the cached ones too.")] = False,
    as_json: Annotated[bool, flag("--json", "Print every stage as JSON.")] = False,
) -> None:
    """Show what a run would do, and why.

    It writes nothing and starts no Ray. What follows a stage that will run is a forecast: the run may find
    some of it cached, or need a few more stages. Example: `convert-fleet plan zoo.yaml`

    Exits with 0 whatever the plan holds, or with 2 if the zoo or its output cannot be used.
    """
    from pipeline import api
    from pipeline.cli.plan_text import plan_text

    loaded = api.load_zoo(zoo)
    for warning in loaded.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    planned = api.plan(loaded, output=output, only=only or ())
    print(json.dumps(planned.to_json(), indent=2) if as_json else plan_text(planned, everything=everything))


def run(
    zoo: ZooFile,
    address: Address = None,
    output: OtherOutput = None,
    only: Only = None,
    force: Force = False,
    accept_breaking: AcceptBreaking = False,
) -> None:
    """Convert models, and publish those that pass.

    Each model is built for each of its targets and precisions, and each such build is called a variant. Work
    that is cached does not run again. Example: `convert-fleet run zoo.yaml --only 'ranker-*'`

    Exits with 0 if every variant passed, with 1 if some did not or the run was interrupted (the others are
    still published), and with 2 if the run could not start or go on.
    """
    from pipeline import api
    from pipeline.fleet.telling import telling_of_failure
    from pipeline.reports.views.summary import print_summary

    with telling_of_failure(zoo):
        loaded = api.load_zoo(zoo)
    report = api.run(
        loaded, address=address, output=output, only=only or (), force=force, accept_breaking=accept_breaking
    )
    print_summary(report, output or loaded.output)
    if report.interrupted:  # a normal exit would wait for threads that are still retrying a request
        os._exit(report.exit_code)
    raise typer.Exit(report.exit_code)
