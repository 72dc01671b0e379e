"""Picking the samples on which every precision of a model is tried out, and running them in float."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.conversion.precision.search.aim import Aim, load_goal
from pipeline.core.batches import read_batches
from pipeline.core.labels import read_labels
from pipeline.core.signature import Signature
from pipeline.core.tolerance import Limits
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.conversion.precision.search.goal import Goal
    from pipeline.conversion.precision.search.rehearsal import Rehearsal


@dataclass(frozen=True)
class Rehearse(Stage[None]):
    name = "rehearse"
    libraries = ("onnxruntime",)

    graph: Artifact
    signature: Artifact
    ranges: Artifact
    samples: Artifact
    corners: Artifact | None = None  # without them nothing is tried, and the first batch's inputs will do
    labels: Artifact | None = None  # of `samples`, for a search that aims at the task's score

    def run(self, workspace: Workspace) -> None:
        from pipeline.conversion.precision.calibrate.statistics import Ranges
        from pipeline.conversion.precision.rebatch import Rebatcher
        from pipeline.conversion.precision.search.rehearsal import rehearse, with_labels
        from pipeline.runtime.runners.onnxruntime import Session

        rebatcher = Rebatcher(Signature.load(workspace.open(self.signature)))
        rehearsal = rehearse(
            Session(workspace.open(self.graph), workspace.threads) if self.corners else lambda inputs: {},
            read_batches(workspace.open(self.samples), slice(None if self.corners else 1)),
            read_batches(workspace.open(self.corners)) if self.corners else (),
            rebatcher,
            Ranges.load(workspace.open(self.ranges)),
        )
        if self.labels:
            origin, labels = (
                read_batches(workspace.open(self.samples)),
                read_labels(workspace.open(self.labels)),
            )
            rehearsal = replace(rehearsal, inputs=with_labels(rehearsal.inputs, origin, labels, rebatcher))
        rehearsal.save(workspace.out)


@dataclass(frozen=True)
class Audition:
    """What `Rehearse` wrote, and what a choice has to keep on it. With no tolerance, nothing is tried."""

    rehearsal: Artifact
    tolerance: Limits | None = None
    logits: tuple[str, ...] = ()
    metric: Code | None = None
    aim: Aim | None = None

    @contextmanager
    def load(self, workspace: Workspace) -> "Iterator[tuple[Rehearsal, Goal | None]]":
        from pipeline.conversion.precision.search.rehearsal import Rehearsal

        with load_goal(workspace, self.tolerance, self.logits, self.metric, self.aim) as goal:
            yield Rehearsal.load(workspace.open(self.rehearsal)), goal
