"""Choosing the layers to quantize and their scales, once for all the targets."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.stages.base import Stage
from pipeline.stages.code import Code
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Precision
from pipeline.zoo.schema import Tolerance

if TYPE_CHECKING:
    from pipeline.precision.outcome import Goal
    from pipeline.precision.rebatch import Rebatcher
    from pipeline.tensors.batches import Batch


@dataclass(frozen=True)
class Rehearsal:
    """Calibration samples to try choices out on. With no tolerance to keep, nothing is tried."""

    signature: Artifact
    samples: Artifact
    tolerance: Tolerance | None = None
    logits: tuple[str, ...] = ()
    metric: Code | None = None

    def __post_init__(self) -> None:
        if self.tolerance and self.tolerance.metric:  # its code is in the key; its path must not be
            limits = self.tolerance.metric.model_copy(update={"function": ""})
            object.__setattr__(self, "tolerance", self.tolerance.model_copy(update={"metric": limits}))

    @contextmanager
    def load(self, workspace: Workspace) -> "Iterator[tuple[Iterator[Batch], Rebatcher, Goal | None]]":
        from pipeline.precision.outcome import Goal
        from pipeline.precision.rebatch import Rebatcher
        from pipeline.tensors.batches import read_batches
        from pipeline.tensors.signature import Signature

        rebatcher = Rebatcher(Signature.load(workspace.open(self.signature)))
        with self.metric.load(workspace) if self.metric else nullcontext() as metric:
            goal = Goal(self.tolerance, self.logits, metric) if self.tolerance else None
            yield read_batches(workspace.open(self.samples)), rebatcher, goal


@dataclass(frozen=True)
class Quantize(Stage):
    name = "quantize"
    libraries = ("onnxruntime",)

    graph: Artifact
    statistics: Artifact
    rehearsal: Rehearsal
    precision: Precision
    method: str
    percentile: float
    keep_float: tuple[str, ...] = ()

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.graph.files import load_graph
        from pipeline.precision.choosing import Options, choose_scheme
        from pipeline.precision.formats import FORMATS
        from pipeline.precision.statistics import Statistics

        model, statistics = (
            load_graph(workspace.open(self.graph)),
            Statistics.load(workspace.open(self.statistics)),
        )
        with self.rehearsal.load(workspace) as (batches, rebatcher, goal):
            options = Options(FORMATS[self.precision], self.method, self.percentile, self.keep_float, goal)
            scheme, info = choose_scheme(model, statistics, batches, rebatcher, options, workspace.threads)
        scheme.save(workspace.out)
        return info
