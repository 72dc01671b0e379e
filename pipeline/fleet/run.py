"""One run of a zoo, from the check of its output to its report."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from pipeline.conversion.release.steps import ThisRun
from pipeline.core.errors import StoreError
from pipeline.core.variants import Variant
from pipeline.core.wording import some_of
from pipeline.fleet.conversion import convert_all, variants_of, window_for
from pipeline.fleet.expansion import list_models
from pipeline.fleet.giving_up import while_reachable
from pipeline.fleet.interruption import Interruption
from pipeline.fleet.recorder import Recorder
from pipeline.fleet.telling import Summary
from pipeline.fleet.vanished import vanished_matches
from pipeline.reports.record import record_run
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.reports.running import (
    first_use_of_the_output,
    kept_marked,
    marker_path,
    overlaps_an_earlier_run,
)
from pipeline.reports.views.progress import Progress
from pipeline.reports.views.terminal import line, show
from pipeline.runtime.run_ids import new_run_id
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.driver import drive
from pipeline.scheduler.inputs.listing import Listings
from pipeline.scheduler.ray.executor import RayExecutor
from pipeline.scheduler.resolver import Resolver
from pipeline.store import Store
from pipeline.zoo.schema import Zoo

_MAX_NAMES = 100
_UNFINISHED = "The run was interrupted before this variant finished. Run again: finished stages are cached."


def run_zoo(
    zoo: Zoo,
    address: str | None,
    only: tuple[str, ...],
    force: bool,
    accept_breaking: bool,
    reword: Callable[[str], str] = str,
) -> RunReport:
    """`reword` puts each error and warning in the terms of a user who wrote no zoo."""
    with Interruption() as interruption:
        return _run(zoo, address, only, force, accept_breaking, reword, interruption)


def _run(
    zoo: Zoo,
    address: str | None,
    only: tuple[str, ...],
    force: bool,
    accept_breaking: bool,
    reword: Callable[[str], str],
    interruption: Interruption,
) -> RunReport:
    cache = Cache(zoo.output, zoo.buckets)
    with first_use_of_the_output():
        run_id = new_run_id(cache.store)
    report = RunReport(run_id, time.time(), time.time(), only=only, zoo=zoo.path)
    store, executor = cache.store, RayExecutor(cache, address, marker_path(run_id))
    resolver = Resolver(cache, Listings(zoo.buckets, Path(zoo.path).parent, cache), executor, force=force)
    variants: list[Variant] = []
    retired: set[str] = set()
    summary = Summary(report, zoo)

    def window() -> int:
        return window_for(executor.processors)

    async def convert() -> None:
        models = await list_models(zoo, resolver.listings, only)
        variants.extend(variant for listed in models for variant in variants_of(listed.model))
        overlaps = await asyncio.to_thread(overlaps_an_earlier_run, store, run_id)
        report.warnings = await asyncio.to_thread(vanished_matches, store, zoo, models, only)
        await executor.start()
        with Progress(len(variants)) as progress:
            for warning in (*zoo.warnings, *report.warnings):
                progress.note(f"warning: {warning}")
            this_run = ThisRun(run_id, store, force, accept_breaking, overlaps)
            recorder = Recorder(report, store, progress, retired, reword)
            work = convert_all(zoo, models, resolver, recorder, this_run, window)
            await while_reachable(store, work, report, variants)

    async def convert_and_record() -> None:
        # The executor closes after the report is saved: there may be only 3 s.
        with kept_marked(store, run_id), closing(executor):
            report.interrupted = await interruption.cuts_short(asyncio.create_task(convert()))
            report.gpu_seconds_held = executor.gpu_seconds_held
            _complete(report, variants, retired)
            if report.interrupted:
                summary.send_soon()
            _record(store, report)

    drive(convert_and_record())
    summary.send()
    return report


def _complete(report: RunReport, variants: list[Variant], retired: set[str]) -> None:
    rows = {row.variant: row for row in report.variants}
    report.variants = [
        rows.get(variant) or VariantRow(**variant._asdict(), status="failed", error=_UNFINISHED)
        for variant in variants
        if variant.model not in retired
    ]
    if retired:
        report.warnings.append(
            f"Left out as retired: {some_of(sorted(retired), _MAX_NAMES)}. Take such a model out of the zoo, "
            "or bring it back with `convert-fleet retire OUTPUT MODEL --undo`."
        )
    report.finished_at = time.time()


def _record(store: Store, report: RunReport) -> None:
    try:
        record_run(store, report)
    except StoreError as error:  # releases were published, so the summary and notifications still matter
        show([line(f"error: the run's report was not saved: {error}")], sys.stderr)
        report.interrupted = True
        report.warnings.append(f"The run's report was not saved: {error}")
