"""The command that proves releases on this machine."""

from collections import Counter
from typing import Annotated

import typer

from pipeline.cli.findings import finish, say


def verify(
    path: Annotated[
        str, typer.Argument(help="An output, a folder under its models/, or one release; local or s3://.")
    ],
    strict: Annotated[
        bool,
        typer.Option(help="With --no-strict, an artifact that could not be proven here is no failure."),
    ] = True,
) -> None:
    """Check every digest, then replay the golden cases on this machine. Exit 1 unless all is proven."""
    from pipeline.runtime import verify as verifying
    from pipeline.store import open_store

    counts: Counter[str] = Counter()
    for finding in verifying.verify(open_store(path)):
        counts[finding.kind] += finding.kind != "note"
        say(finding.kind, finding.subject, finding.text)
    unproven = counts["graph only"] + counts["inconclusive"]
    if strict and unproven:
        say("note", path, "Not every artifact was proven on this machine. --no-strict accepts that.")
    finish(counts, failed=bool(counts["failed"] or (strict and unproven)))


COMMANDS = [verify]
