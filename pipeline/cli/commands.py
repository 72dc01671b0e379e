"""The `convert-fleet` command. Each subcommand imports what it needs when it runs."""

from typing import Annotated

import typer

from pipeline.cli import convert, one_model, outputs, releases, reports, upkeep, zoo

app = typer.Typer(
    name="convert-fleet",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would take longer to import than the rest of --help
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command in (
    one_model.convert,
    *(zoo.init, zoo.check, zoo.schema, convert.plan, convert.run, reports.report, reports.diff),
    *(outputs.status, outputs.promote),
    *(
        releases.verify,
        releases.triton,
        releases.rollback,
        releases.reinstate,
        releases.retire,
        upkeep.doctor,
        upkeep.gc,
    ),
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from pipeline.core.installed import FULL_PACKAGE, LIGHT_PACKAGE, exact_version

        print(
            "convert-fleet",
            exact_version(FULL_PACKAGE, LIGHT_PACKAGE) or "(a checkout that is not installed)",
        )
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Convert PyTorch models to ONNX graphs and engines, check them against PyTorch, and publish them.

    A zoo is the YAML file that lists your models. Its output is the folder or bucket that gets the results.
    To begin, try `convert-fleet convert`, or `convert-fleet init my-zoo`. Every command has its own `--help`.

    Every command exits with 2 if it cannot start or go on, as after a mistake in the zoo or in a flag.
    """
