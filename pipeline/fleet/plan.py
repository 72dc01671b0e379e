"""What a run would do, from listings and the cache alone."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pipeline.conversion.release.steps import ThisRun
from pipeline.fleet.conversion import convert_all
from pipeline.fleet.expansion import list_models
from pipeline.reports.rows import SHARED_WITH, LayerRow, StageRow, VariantRow
from pipeline.scheduler.cache import Cache, ReadOnlyNotes
from pipeline.scheduler.driver import drive
from pipeline.scheduler.inputs.listing import Listings
from pipeline.scheduler.resolver import Resolver
from pipeline.zoo.schema import Zoo

Action = Literal["run", "cached", "skip", "fail"]
_ACTIONS: dict[str, Action] = {"ran": "run", "cached": "cached", "skipped": "skip", "failed": "fail"}
_WINDOW = 16
# Stages are asked for in parallel, so a plan sorts them. One that is not named here comes last.
_FLOW = (
    *("fetch", "unpack", "list-parts", "read-adapter", "adapt"),
    *("describe", "samples", "labels", "reference", "export", "bind", "rewrite"),
    *("calibrate", "merge", "ranges", "rehearse", "quantize", "lower", "check", "probe", "build"),
    *("validate", "outline", "golden", "configure", "predict", "score", "time"),
)


@dataclass(frozen=True)
class PlannedStage:
    model: str | None
    target: str | None
    precision: str | None
    stage: str
    action: Action
    reason: str
    graph: str | None = None  # None unless the model has several, and the stage works on one

    @property
    def is_shared(self) -> bool:
        """Another model or variant needs the same work, and the plan lists it as `run` there."""
        return self.action == "skip" and self.reason.startswith(SHARED_WITH)


@dataclass
class Plan:
    """What follows a stage that will run is a forecast: it may prove to be cached, or to need more stages."""

    stages: list[PlannedStage] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # the variants already known not to pass, and why

    @property
    def to_run(self) -> list[PlannedStage]:
        return [stage for stage in self.stages if stage.action == "run"]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": 1, **asdict(self)}


class _PlanCollector:
    def __init__(self) -> None:
        self._stages: list[tuple[PlannedStage, str, str | None]] = []  # each with its label and its work
        self._problems: dict[str, str] = {}

    def stage_started(self, label: str) -> None:
        """Nothing starts in a plan."""

    async def stage_ended(self, label: str, row: StageRow, log: str, work: str | None) -> None:
        action, reason = _ACTIONS[row.outcome], row.reason or "a new release, if it passes"
        planned = PlannedStage(row.model, row.target, row.precision, row.stage, action, reason, row.graph)
        self._stages.append((planned, label, work))

    def variant_ended(self, row: VariantRow, layers: list[LayerRow]) -> None:
        if row.error:
            self._problems[str(row.variant)] = f"{row.status}: {row.error}"

    def model_retired(self, model: str, variants: int) -> None:
        self._stages.append((PlannedStage(model, None, None, "fetch", "skip", "retired"), model, None))

    def plan(self) -> Plan:
        """Shared work is put down to the first stage in the list that needs it, whichever asked first."""
        plan, owners = Plan(problems=dict(sorted(self._problems.items()))), dict[str | None, str]()
        for stage, label, work in sorted(self._stages, key=lambda each: _place(*each[:2])):
            if stage.action == "run" and (owner := owners.setdefault(work, label)) != label:
                plan.stages.append(replace(stage, action="skip", reason=SHARED_WITH + owner))
            else:
                plan.stages.append(stage)
        return plan


def _place(stage: PlannedStage, label: str) -> tuple[str, int, str]:
    return stage.model or "", _FLOW.index(stage.stage) if stage.stage in _FLOW else len(_FLOW), label


def make_plan(zoo: Zoo, only: Sequence[str]) -> Plan:
    collector = _PlanCollector()

    async def look() -> None:
        cache = Cache(zoo.output, zoo.buckets)
        listings = Listings(zoo.buckets, Path(zoo.path).parent, ReadOnlyNotes(cache))
        models, resolver = await list_models(zoo, listings, only), Resolver(cache, listings, executor=None)
        await convert_all(zoo, models, resolver, collector, ThisRun("", cache.store), lambda: _WINDOW)

    drive(look())
    return collector.plan()
