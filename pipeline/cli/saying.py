"""A line for each thing that a command did, and its last line."""

from collections import Counter

import typer

from pipeline.core.variants import Variant
from pipeline.core.wording import tally


def say(kind: str, subject: str | Variant, text: str) -> None:
    from pipeline.reports.views.terminal import STYLES, line, show

    first, *rest = f"{subject}: {text}".split("\n")
    show(
        [line(f"{kind:13}", STYLES.get(kind, "dim")) + line(first), *(line(" " * 13 + each) for each in rest)]
    )


def finish(counts: Counter[str], *, failed: bool) -> None:
    from pipeline.reports.views.terminal import line, show

    show([line(f"{tally(counts)}.", "bold red" if failed else "bold")])
    raise typer.Exit(int(failed))
