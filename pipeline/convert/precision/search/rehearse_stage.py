"""Picking the samples on which every precision of a model is tried out, and running them in float."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.core.batches import read_batches
from pipeline.core.signature import Signature
from pipeline.core.tolerance import Limits
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.convert.precision.search.goal import Goal
    from pipeline.convert.precision.search.rehearsal import Rehearsal


@dataclass(frozen=True)
class Rehearse(Stage[None]):
    name = "rehearse"
    libraries = ("onnxruntime",)

    graph: Artifact
    signature: Artifact
    ranges: Artifact
    samples: Artifact
    corners: Artifact | None = None  # without them nothing is tried, and the first batch's inputs will do

    def run(self, workspace: Workspace) -> None:
        from pipeline.convert.precision.calibrate.statistics import Ranges
        from pipeline.convert.precision.rebatch import Rebatcher
        from pipeline.convert.precision.search.rehearsal import rehearse
        from pipeline.runtime.runners.onnxruntime import Session

        rehearsal = rehearse(
            Session(workspace.open(self.graph), workspace.threads) if self.corners else lambda inputs: {},
            read_batches(workspace.open(self.samples), slice(None if self.corners else 1)),
            read_batches(workspace.open(self.corners)) if self.corners else (),
            Rebatcher(Signature.load(workspace.open(self.signature))),
            Ranges.load(workspace.open(self.ranges)),
        )
        rehearsal.save(workspace.out)


@dataclass(frozen=True)
class Audition:
    """What `Rehearse` wrote, and what a choice has to keep on it. With no tolerance, nothing is tried."""

    rehearsal: Artifact
    tolerance: Limits | None = None
    logits: tuple[str, ...] = ()
    metric: Code | None = None

    @contextmanager
    def load(self, workspace: Workspace) -> "Iterator[tuple[Rehearsal, Goal | None]]":
        from pipeline.convert.precision.search.goal import Goal
        from pipeline.convert.precision.search.rehearsal import Rehearsal

        with self.metric.load(workspace) if self.metric else nullcontext() as metric:
            goal = Goal(self.tolerance, self.logits, metric) if self.tolerance else None
            yield Rehearsal.load(workspace.open(self.rehearsal)), goal
