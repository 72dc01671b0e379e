"""The `convert-fleet` command. Each subcommand imports what it needs when it runs."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from pipeline.cli import convert, releases, reports, upkeep, zoo
from pipeline.core.errors import FleetError, out_of_memory

app = typer.Typer(
    name="convert-fleet",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would take longer to import than the rest of --help
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command in (
    *(zoo.init, zoo.check, zoo.schema, convert.plan, convert.run, reports.report, reports.diff),
    *(releases.verify, releases.triton, releases.rollback, releases.reinstate, upkeep.doctor, upkeep.gc),
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from pipeline.core.installed import exact_version

        print("convert-fleet", exact_version("convert-fleet") or "(a checkout that is not installed)")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Convert PyTorch models to ONNX graphs and engines, check them against PyTorch, and publish them.

    A zoo is the YAML file that lists your models. Its output is the folder or bucket that gets the results.
    To begin, type `convert-fleet init my-zoo`. Every command has a `--help` of its own.

    Every command exits with 2 if it cannot start, for example because of a mistake in the zoo or in a flag.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="convert-fleet")
    except FleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError as error:
        print(f"error: {out_of_memory(error)}", file=sys.stderr)
        sys.exit(2)
