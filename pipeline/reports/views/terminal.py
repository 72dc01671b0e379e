"""Lines and tables for a terminal or a log. No text is read as markup, wrapped or cut to fit."""

import errno
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from pipeline.core.wording import printable

STYLES = {
    **dict.fromkeys(("validated", "passed", "written", "rolled back", "reinstated"), "green"),
    **dict.fromkeys(("promoted", "updated", "recommended"), "green"),
    **dict.fromkeys(("unschedulable", "warning", "graph only", "inconclusive", "note"), "yellow"),
    **dict.fromkeys(("failed", "deployed"), "bold red"),
    "built": "cyan",
    **dict.fromkeys(("rejected", "held back"), "red"),
}


def line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[str]) -> list[Text]:
    """Columns are right-aligned unless named in `left`. rich's own Table takes seconds for 4,000 rows."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines: list[Text] = []
    for row in cells:
        text = Text(style="" if lines else "bold")
        for name, width, cell in zip(header, widths, row, strict=True):
            padding = " " * (width - cell_len(cell))
            style = STYLES.get(cell) if name == "status" else None
            text.append(f"{cell}{padding}  " if name in left else f"{padding}{cell}  ", style)
        text.rstrip()
        lines.append(text)
    return lines


@contextmanager
def unless_gone(stream: IO[str]) -> Iterator[None]:
    """A reader that went away, as `| head` or a closed terminal does, must not end a run."""
    try:
        yield
    except BrokenPipeError:
        pass
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())  # what is buffered would fail again at exit


def show(lines: Iterable[Text], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    console = Console(file=stream, soft_wrap=True)
    if console.is_terminal:
        with console.capture() as captured:
            console.print(Text("\n").join(lines))
        text = captured.get()
    else:
        text = "".join(f"{each.plain}\n" for each in lines)
    with unless_gone(stream):
        stream.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
        stream.flush()
