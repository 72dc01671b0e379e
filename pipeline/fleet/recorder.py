"""Collecting a run's rows and logs as they come, and showing its progress."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable

from pipeline.core.errors import StoreError
from pipeline.reports.rows import LayerRow, RunReport, StageRow, VariantRow
from pipeline.reports.run_files import run_folder
from pipeline.reports.views.progress import Progress
from pipeline.store import Store


class Recorder:
    def __init__(
        self,
        report: RunReport,
        store: Store,
        progress: Progress,
        retired: set[str],
        reword: Callable[[str], str],
    ) -> None:
        self._report = report
        self._store = store
        self._progress = progress
        self._retired = retired
        self._reword = reword
        self._log_names: Counter[str] = Counter()

    def stage_started(self, label: str) -> None:
        self._progress.stage_started(label)

    async def stage_ended(self, label: str, row: StageRow, log: str, work: str | None) -> None:
        self._report.stages.append(row)
        self._progress.stage_ended(label, row)
        if not log.strip():
            return
        stem = re.sub(r"[^\w.-]+", "-", label.removeprefix(row.model or ""))[:120].strip("-")
        name = f"logs/{row.model}/{stem}"
        self._log_names[name] += 1
        path = f"{name}.log" if self._log_names[name] == 1 else f"{name}.{self._log_names[name]}.log"
        folder = run_folder(self._report.run_id)
        try:
            await asyncio.to_thread(self._store.write, f"{folder}/{path}", log.encode())
            row.log = path
        except StoreError as error:
            self._progress.note(f"warning: the log of {label} was not saved: {error}")

    def variant_ended(self, row: VariantRow, layers: list[LayerRow]) -> None:
        row.error = row.error and self._reword(row.error)
        row.warnings = list(map(self._reword, row.warnings))
        self._report.variants.append(row)
        self._report.layers += layers
        self._progress.variant_ended(row)

    def model_retired(self, model: str, variants: int) -> None:
        self._retired.add(model)
        self._progress.total_variants -= variants
