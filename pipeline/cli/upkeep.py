"""The commands that look after a machine or an output."""

from typing import Annotated

import typer

from pipeline.cli.parameters import Address, BucketsFrom, Output, argument, buckets_of, flag, option
from pipeline.core.wording import plural, printable


def doctor(
    zoo: Annotated[str | None, argument("ZOO", "Also check this zoo's output, inputs and targets.")] = None,
    address: Address = None,
) -> None:
    """Show what can be built and run here.

    It looks at this machine, and at the cluster if there is one. A `note` is about something that is missing
    but may not be needed. Example: `convert-fleet doctor zoo.yaml`

    Exits with 0, with 1 if it found a `problem`, or with 2 if the zoo or the cluster cannot be used.
    """
    from pipeline.api import load_zoo
    from pipeline.operations.doctor import examine

    levels = set()
    for level, subject, text in examine(load_zoo(zoo) if zoo else None, address):
        levels.add(level)
        print(f"{level:8}{subject:16} {text}", flush=True)
    raise typer.Exit(int("problem" in levels))


def gc(
    output: Output,
    keep: Annotated[int, option("N", "How many releases of each variant, and how many runs, to keep.")],
    dry_run: Annotated[bool, flag("--dry-run", "List what would be removed, and remove nothing.")] = False,
    zoo: BucketsFrom = None,
) -> None:
    """Remove old releases, runs and unused cache.

    It never removes a current release or a file of your own, and it is safe while a run is under way.
    Example: `convert-fleet gc out --keep 5 --dry-run`

    Exits with 0, or with 2 if no run has been made in that output.
    """
    from pipeline.operations.gc import collect

    garbage = collect(output, keep, dry_run=dry_run, buckets=buckets_of(zoo))
    verb = "would remove" if dry_run else "removed"
    for line in [*(f"{verb} {entry.path}" for entry in garbage.entries), *garbage.notes]:
        print(printable(line))
    counts = (
        f"{plural(len(garbage.releases), 'release')}, {plural(len(garbage.runs), 'run')}, "
        f"{plural(len(garbage.cache), 'cache file')} "
        f"and {plural(len(garbage.unfinished_writes), 'unfinished write')}"
    )
    print(f"{verb.capitalize()} {counts}: {sum(entry.size for entry in garbage.entries) / 1e6:,.1f} MB.")
