"""The command that takes a release out of service."""

from typing import Annotated

import typer

from pipeline.cli.findings import PrecisionOption, Target, say
from pipeline.cli.reports import Output
from pipeline.variants import Variant


def rollback(
    output: Output,
    model: Annotated[str, typer.Argument(help="The model's name.")],
    target: Target,
    precision: PrecisionOption,
    release: Annotated[
        str | None, typer.Option(metavar="ID", help="A release's id, or its start. Default: the one before.")
    ] = None,
) -> None:
    """Make an earlier release current. Runs leave it so until the variant's inputs change."""
    from pipeline.releases.rollback import roll_back
    from pipeline.store import open_store

    variant = Variant(model, target, precision)
    before, after = roll_back(open_store(output), variant, release)
    if after == before:
        say("unchanged", str(variant), f"{after.release} is current already.")
    else:
        hold = " Runs leave it so until the variant's inputs change." if after.rolled_back else ""
        say(
            "written", str(variant), f"{after.release} ({after.status}) replaces {before.release[:12]}.{hold}"
        )


COMMANDS = [rollback]
