"""The `convert-fleet` command. Each subcommand imports what it needs when it runs."""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from pipeline.cli import convert, reports, rollback, triton, upkeep, verify, zoo
from pipeline.core.errors import FleetError

app = typer.Typer(
    name="convert-fleet",
    help="Convert a zoo of PyTorch models to checked engines, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would take longer to import than the rest of --help
)
for module in (zoo, convert, reports, verify, triton, rollback, upkeep):
    for command in module.COMMANDS:
        app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    # Left alone, the collector walks every class again and again during imports, and once more at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="convert-fleet")
    except FleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
