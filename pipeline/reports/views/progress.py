"""A run's progress on stderr: a live display on a terminal, and a plain line per event in a job log."""

import sys
import time
from collections import Counter
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.core import wording
from pipeline.reports.rows import OUTCOMES, StageRow, VariantRow
from pipeline.reports.views.terminal import STYLES, line, show, unless_gone

MAX_RUNNING_SHOWN = 8


class Progress:
    def __init__(self, total_variants: int) -> None:
        self.total_variants = total_variants
        self._started = time.monotonic()
        self._running: dict[str, float] = {}
        self._done = 0
        self._outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and (console := Console(stderr=True)).is_interactive:
            self._live = Live(self, console=console, transient=True, redirect_stdout=False)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            with unless_gone(self._live.console.file):
                self._live.stop()

    def stage_started(self, label: str) -> None:
        self._running[label] = time.monotonic()
        if not self._live:
            self._print(line(f"started {label}"))

    def stage_ended(self, label: str, row: StageRow) -> None:
        """Cached and skipped stages are only counted: a quiet night has thousands."""
        self._running.pop(label, None)
        self._outcomes[row.outcome] += 1
        if row.outcome in ("ran", "failed") and not self._live:
            place = f" on {row.node}" if row.node else ""
            tries = f", {row.attempts} attempts" if row.attempts > 1 else ""
            self._print(line(f"{row.outcome} {label} in {wording.duration(row.wall_s)}{place}{tries}"))

    def variant_ended(self, row: VariantRow) -> None:
        self._done += 1
        cause = f": {wording.first_line(row.error)}" if row.error else ""
        count = f"[{self._done}/{self.total_variants}] "
        self._print(line(count) + line(row.status, STYLES[row.status]) + line(f" {row.variant}{cause}"))

    def note(self, text: str) -> None:
        for part in text.split("\n"):
            self._print(line(part))

    def _print(self, text: Text) -> None:
        if self._live:
            with unless_gone(self._live.console.file):
                self._live.console.print(text)
        else:
            show([Text.assemble(time.strftime("%H:%M:%S "), text)], sys.stderr)

    def __rich__(self) -> Group:
        now, done = time.monotonic(), self._done
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(self.total_variants, done, width=24),
            line(f"{done:,}/{self.total_variants:,} variants in {wording.duration(now - self._started)}"),
            line(f"stages: {wording.tally(self._outcomes)}", "dim"),
        )
        running = list(self._running.copy().items())  # this runs in rich's refresh thread
        shown = running[:MAX_RUNNING_SHOWN]
        lines = [line(f"{wording.duration(now - since):>8}  {label}") for label, since in shown]
        if len(running) > len(lines):
            lines.append(line(f"{'':8}  and {len(running) - len(lines):,} more", "dim"))
        return Group(bar, *lines)
