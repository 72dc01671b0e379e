"""The commands that prove, ship and roll back releases."""

from collections import Counter
from typing import Annotated

import typer

from pipeline.cli.reports import Output
from pipeline.variants import Precision, Variant

Target = Annotated[str, typer.Option(metavar="NAME", help="A target of the zoo.")]
PrecisionOption = Annotated[Precision, typer.Option(help="A precision of that target.")]

_STYLES = {
    "passed": "green",
    "written": "green",
    "graph only": "yellow",
    "inconclusive": "yellow",
    "note": "yellow",
    "failed": "bold red",
}


def verify(
    path: Annotated[
        str, typer.Argument(help="An output, a folder under its models/, or one release; local or s3://.")
    ],
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 unless each artifact itself passed.")
    ] = False,
) -> None:
    """Check every digest, then replay the golden cases on this machine. Exit 1 if anything is wrong."""
    from pipeline.releases import verify as verifying
    from pipeline.store import open_store

    counts: Counter[str] = Counter()
    for finding in verifying.verify(open_store(path)):
        counts[finding.kind] += finding.kind != "note"
        _say(finding.kind, finding.subject, finding.text)
    unproven = counts["graph only"] + counts["inconclusive"]
    _finish(counts, failed=bool(counts["failed"] or (strict and unproven)))


def triton(
    output: Output,
    target: Target,
    precision: PrecisionOption,
    to: Annotated[str, typer.Option(metavar="URI", help="The model repository: a folder or s3:// prefix.")],
) -> None:
    """Write the current releases of one target and precision into a Triton model repository."""
    from pipeline.releases.triton import write_repository
    from pipeline.store import open_store

    counts: Counter[str] = Counter()
    for export in write_repository(open_store(output), target, precision, open_store(to)):
        counts[export.outcome] += 1
        _say(export.outcome, export.model, export.text)
    _finish(counts, failed=bool(counts["failed"]))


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
        _say("unchanged", str(variant), f"{after.release} is current already.")
    else:
        hold = " Runs leave it so until the variant's inputs change." if after.rolled_back else ""
        _say(
            "written", str(variant), f"{after.release} ({after.status}) replaces {before.release[:12]}.{hold}"
        )


def _say(kind: str, subject: str, text: str) -> None:
    from pipeline.reports.terminal import line, show

    first, *rest = text.split("\n")
    show(
        [
            line(f"{kind:13}", _STYLES.get(kind, "dim")) + line(f"{subject}: {first}"),
            *(line(f"{'':13}{each}") for each in rest),
        ]
    )


def _finish(counts: Counter[str], *, failed: bool) -> None:
    from pipeline.reports.terminal import line, show
    from pipeline.reports.wording import tally

    show([line(f"{tally(counts)}.", "bold red" if failed else "bold")])
    raise typer.Exit(int(failed))


COMMANDS = [verify, triton, rollback]
