"""The commands that say what an output serves, and take that to another."""

from collections import Counter
from typing import Annotated

import typer

from pipeline.cli.convert import Only
from pipeline.cli.parameters import BucketsFrom, Output, argument, buckets_of, flag, no_file
from pipeline.cli.saying import finish, say
from pipeline.store import open_store


def status(
    output: Output,
    only: Only = None,
    as_json: Annotated[bool, flag("--json", "Print it as JSON, with whole ids and digests.")] = False,
    zoo: BucketsFrom = None,
) -> None:
    """List the current releases, and what is rolled back or retired.

    For each variant it shows the release, since when it is current, and its checkpoint. It reads only the
    records: `verify` checks the files. Example: `convert-fleet status out --only 'ranker*'`

    Exits with 0, with 1 if a record cannot be read, or with 2 if the output holds no release.
    """
    import msgspec

    from pipeline.cli.status_text import status_lines
    from pipeline.operations.outputs.status import read_status
    from pipeline.reports.views.terminal import show

    found = read_status(open_store(output, buckets_of(zoo)), only or ())
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(found)))
    else:
        show(status_lines(found))
    raise typer.Exit(int(bool(found.errors)))


def promote(
    source: Annotated[str, argument("FROM", "The output to copy from.", callback=no_file)],
    destination: Annotated[str, argument("TO", "The output to copy to. It may be new.", callback=no_file)],
    only: Only = None,
    dry_run: Annotated[bool, flag("--dry-run", "Say what would happen, and write nothing.")] = False,
    accept_breaking: Annotated[
        bool, flag("--accept-breaking", "Promote a release even if it would break the callers of TO's.")
    ] = False,
    accept_downgrade: Annotated[
        bool, flag("--accept-downgrade", "Promote a release that is older, less proven or scores worse.")
    ] = False,
    zoo: BucketsFrom = None,
) -> None:
    """Copy one output's current releases to another, and make them current there.

    It builds nothing, checks every file that it copies, and holds back what was rolled back in either output.
    Each may be a folder or an s3:// prefix. Example: `convert-fleet promote staging s3://ml/production`

    Exits with 0, with 1 if something was held back or failed (the rest is promoted), or with 2 if nothing was
    started.
    """
    from pipeline.operations.outputs.offer import Options
    from pipeline.operations.outputs.promotion import promote_output

    buckets, options = buckets_of(zoo), Options(dry_run, accept_breaking, accept_downgrade)
    stores = open_store(source, buckets), open_store(destination, buckets)
    counts: Counter[str] = Counter()
    for outcome in promote_output(*stores, only or (), options):
        counts[outcome.kind] += 1
        if outcome.kind != "unchanged":
            say(outcome.kind, outcome.subject, outcome.text)
    if dry_run:
        say("note", destination, "This was a dry run: nothing was written, and no file of FROM was checked.")
    finish(counts, failed=bool(counts["held back"] or counts["failed"]))
