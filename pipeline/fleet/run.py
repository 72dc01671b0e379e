"""One run of a zoo, from the check of its output to its report."""

import asyncio
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from pipeline.convert.release.steps import ThisRun
from pipeline.core.errors import StoreError, UsageError
from pipeline.core.variants import Variant
from pipeline.fleet.conversion import convert_all, variants_of
from pipeline.fleet.expansion import list_models
from pipeline.fleet.recorder import Recorder
from pipeline.fleet.vanished import vanished_matches
from pipeline.reports.notify import notify
from pipeline.reports.record import record_run
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.reports.running import REFRESH_S, mark_running, marker_path, overlaps_an_earlier_run
from pipeline.reports.views.progress import Progress
from pipeline.runtime.current import new_run_id
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.driver import drive
from pipeline.scheduler.inputs.listing import Listings
from pipeline.scheduler.ray.executor import RayExecutor
from pipeline.scheduler.resolver import Resolver
from pipeline.zoo.schema import Zoo

_MODELS_PER_CPU = 4
_MIN_WINDOW = 16


def run_zoo(
    zoo: Zoo, address: str | None, only: tuple[str, ...], force: bool, accept_breaking: bool
) -> RunReport:
    run = _Run(zoo, address, only, force, accept_breaking)
    try:
        mark_running(run.cache.store, run.report.run_id)
    except StoreError as error:
        raise UsageError(f"The output cannot be written. {error.cause}", error.remedy) from error
    # The event loop resets the handlers that it used to Python's defaults.
    handlers = {number: signal.getsignal(number) for number in _stop_signals()}
    try:
        drive(run.carry_out())
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
    notify(run.report, zoo.notify, zoo.buckets)
    return run.report


def _stop_signals() -> tuple[signal.Signals, ...]:
    """Only the main thread may handle any."""
    return (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()


class _Run:
    def __init__(
        self, zoo: Zoo, address: str | None, only: tuple[str, ...], force: bool, accept_breaking: bool
    ) -> None:
        self._zoo = zoo
        self.cache = Cache(zoo.output, zoo.buckets)
        self.report = RunReport(new_run_id(), time.time(), time.time(), only=only, zoo=zoo.path)
        self._accept_breaking = accept_breaking
        self._marker = marker_path(self.report.run_id)
        self._executor = RayExecutor(self.cache, address, self._marker)
        listings = Listings(zoo.buckets, Path(zoo.path).parent)
        self._resolver = Resolver(self.cache, listings, self._executor, force=force)
        self._variants: list[Variant] = []

    async def carry_out(self) -> None:
        converting = asyncio.create_task(self._convert())
        marking = asyncio.create_task(self._keep_marked())
        for number in _stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, converting.cancel)
        try:
            try:
                await converting
            except asyncio.CancelledError:
                self.report.interrupted = True
            for number in _stop_signals():
                asyncio.get_running_loop().remove_signal_handler(number)  # a second one ends it at once
            self._complete_report()
            self._record()  # before Ray is stopped: there may be only 3 s
        finally:
            marking.cancel()
            self._executor.close()
            with suppress(StoreError):
                self.cache.store.delete([self._marker])

    def _record(self) -> None:
        try:
            record_run(self.cache.store, self.report)
        except StoreError as error:  # releases were published, so the summary and notifications still matter
            print(f"error: the run's report was not saved: {error}", file=sys.stderr)
            self.report.interrupted = True

    async def _convert(self) -> None:
        zoo, store, run_id, only = self._zoo, self.cache.store, self.report.run_id, self.report.only
        models = await list_models(zoo, self._resolver.listings, only)
        self._variants = [variant for listed in models for variant in variants_of(listed.model)]
        overlaps = await asyncio.to_thread(overlaps_an_earlier_run, store, run_id)
        self.report.warnings = await asyncio.to_thread(vanished_matches, store, zoo, models, only)
        cpus = await self._executor.start()
        with Progress(len(self._variants)) as progress:
            for warning in (*zoo.warnings, *self.report.warnings):
                progress.note(f"warning: {warning}")
            recorder = Recorder(self.report, store, progress)
            window = max(_MIN_WINDOW, _MODELS_PER_CPU * cpus)
            this_run = ThisRun(run_id, store, self._resolver.force, self._accept_breaking, overlaps)
            await convert_all(zoo, models, self._resolver, recorder, this_run, window)

    async def _keep_marked(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_S)
            with suppress(StoreError):
                await asyncio.to_thread(mark_running, self.cache.store, self.report.run_id)

    def _complete_report(self) -> None:
        report, rows = self.report, {row.variant: row for row in self.report.variants}
        error = "The run was interrupted before this variant finished. Run again: finished stages are cached."
        report.variants = [
            rows.get(variant) or VariantRow(**variant._asdict(), status="failed", error=error)
            for variant in self._variants
        ]
        report.finished_at = time.time()
        report.gpu_seconds_held = self._executor.gpu_seconds_held
