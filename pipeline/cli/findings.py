"""How the commands that work on releases name a variant, and print what they found."""

from collections import Counter
from typing import Annotated

import typer

from pipeline.core.variants import Precision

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


def say(kind: str, subject: str, text: str) -> None:
    from pipeline.reports.views.terminal import line, show

    first, *rest = text.split("\n")
    show(
        [
            line(f"{kind:13}", _STYLES.get(kind, "dim")) + line(f"{subject}: {first}"),
            *(line(f"{'':13}{each}") for each in rest),
        ]
    )


def finish(counts: Counter[str], *, failed: bool) -> None:
    from pipeline.core.wording import tally
    from pipeline.reports.views.terminal import line, show

    show([line(f"{tally(counts)}.", "bold red" if failed else "bold")])
    raise typer.Exit(int(failed))
