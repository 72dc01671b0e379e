"""Ending a run at once when its output is gone, since nothing more could be kept or published."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any

from pipeline.core.variants import Variant
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.store import Store

_LOOK_EVERY_S = 0.2


async def while_reachable(
    output: Store, work: Coroutine[Any, Any, None], report: RunReport, variants: Sequence[Variant]
) -> None:
    """Do the work. If the output is given up on first, every unfinished variant fails with that cause."""
    working = asyncio.create_task(work)
    try:
        while not (gone := output.gone) and not working.done():
            await asyncio.wait([working], timeout=_LOOK_EVERY_S)
    finally:
        working.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()
    if gone:
        report.warnings.append(f"The run gave up: {gone}")
        ended = {row.variant for row in report.variants}
        report.variants += [
            VariantRow(**variant._asdict(), status="failed", error=str(gone))
            for variant in variants
            if variant not in ended
        ]
