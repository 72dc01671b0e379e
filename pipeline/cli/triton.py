"""The command that ships releases to Triton."""

from collections import Counter
from typing import Annotated

import typer

from pipeline.cli.findings import PrecisionOption, Target, finish, say
from pipeline.cli.reports import Output


def triton(
    output: Output,
    target: Target,
    precision: PrecisionOption,
    to: Annotated[str, typer.Option(metavar="URI", help="The model repository: a folder or s3:// prefix.")],
    take_over: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="Put this model's release over one that came from elsewhere."),
    ] = None,
) -> None:
    """Write the current releases of one target and precision into a Triton model repository."""
    from pipeline.operations.triton.repository import write_repository
    from pipeline.store import open_store

    counts: Counter[str] = Counter()
    for export in write_repository(open_store(output), target, precision, open_store(to), take_over or ()):
        counts[export.outcome] += 1
        say(export.outcome, export.model, export.text)
    finish(counts, failed=bool(counts["failed"]))


COMMANDS = [triton]
