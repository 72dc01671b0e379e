"""The commands that look after a machine or an output."""

from typing import Annotated

import typer

from pipeline.cli.convert import Address
from pipeline.cli.reports import Output


def doctor(
    zoo: Annotated[
        str | None, typer.Argument(help="Also check this zoo's output, inputs and targets.")
    ] = None,
    address: Address = None,
) -> None:
    """Show what this machine or cluster can build and run. Exit 1 if it cannot serve the zoo."""
    from pipeline.operations.doctor import examine
    from pipeline.zoo.reader import load_zoo

    levels = set()
    for level, subject, text in examine(load_zoo(zoo) if zoo else None, address):
        levels.add(level)
        print(f"{level:8}{subject:16} {text}", flush=True)
    raise typer.Exit(int("problem" in levels))


def gc(
    output: Output,
    keep: Annotated[
        int, typer.Option(metavar="N", help="Releases to keep of each variant, and runs to keep.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove old releases, old runs and unreferenced cache. Safe beside a running job."""
    from pipeline.core.wording import printable
    from pipeline.operations.gc import collect

    garbage = collect(output, keep, dry_run=dry_run)
    verb = "would remove" if dry_run else "removed"
    for line in [*(f"{verb} {entry.path}" for entry in garbage.entries), *garbage.notes]:
        print(printable(line))
    counts = (
        f"{len(garbage.releases)} releases, {len(garbage.runs)} runs, {len(garbage.cache)} cache files "
        f"and {len(garbage.unfinished_writes)} unfinished writes"
    )
    print(f"{verb.capitalize()} {counts}: {sum(entry.size for entry in garbage.entries) / 1e6:,.1f} MB.")


COMMANDS = [doctor, gc]
