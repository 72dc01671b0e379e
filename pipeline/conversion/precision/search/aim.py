"""What a search is to keep, from the fields of its stage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.conversion.quality.metrics.scoring import Scoring
from pipeline.core.tolerance import Limits
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.workspace import Workspace

if TYPE_CHECKING:
    from pipeline.conversion.precision.search.goal import Goal


@dataclass(frozen=True)
class Aim:
    """The most that the task's score may drop. Nothing of the samples that gate it is in here."""

    scoring: Scoring
    max_drop: float


@contextmanager
def load_goal(
    workspace: Workspace,
    tolerance: Limits | None,
    logits: tuple[str, ...],
    metric: Code | None,
    aim: Aim | None,
) -> "Iterator[Goal | None]":
    from pipeline.conversion.precision.search.goal import Goal

    with ExitStack() as stack:
        function, forecast = stack.enter_context(metric.load(workspace)) if metric else None, None
        if aim:
            from pipeline.conversion.precision.search.forecast import Forecast

            forecast = Forecast(stack.enter_context(aim.scoring.load(workspace)), aim.max_drop)
        yield Goal(tolerance, logits, function, forecast) if tolerance else None
