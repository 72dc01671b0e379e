"""Choosing the layers to quantize and their scales, once for all the targets."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from pipeline.stages.base import Stage
from pipeline.stages.code import Code
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Precision
from pipeline.zoo.schema import Tolerance


@dataclass(frozen=True)
class Quantize(Stage):
    """With no tolerance nothing is tried out, and the method's scales are taken as they are."""

    name = "quantize"
    libraries = ("onnxruntime",)

    graph: Artifact
    signature: Artifact
    statistics: Artifact
    samples: Artifact  # calibration batches
    precision: Precision
    method: str
    percentile: float
    keep_float: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    logits: tuple[str, ...] = ()
    metric: Code | None = None

    def __post_init__(self) -> None:
        if self.tolerance and self.tolerance.metric:  # its code is in the key; its path must not be
            limits = self.tolerance.metric.model_copy(update={"function": ""})
            object.__setattr__(self, "tolerance", self.tolerance.model_copy(update={"metric": limits}))

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.graph.files import load_graph
        from pipeline.precision.choosing import Options, choose_scheme
        from pipeline.precision.formats import FORMATS
        from pipeline.precision.rebatch import Rebatcher
        from pipeline.precision.statistics import Statistics
        from pipeline.precision.trials import Goal
        from pipeline.tensors.batches import read_batches
        from pipeline.tensors.signature import Signature

        with self.metric.load(workspace) if self.metric else nullcontext() as metric:
            goal = Goal(self.tolerance, self.logits, metric) if self.tolerance else None
            scheme, info = choose_scheme(
                load_graph(workspace.open(self.graph)),
                Statistics.load(workspace.open(self.statistics)),
                read_batches(workspace.open(self.samples)),
                Rebatcher(Signature.load(workspace.open(self.signature))),
                Options(FORMATS[self.precision], self.method, self.percentile, self.keep_float, goal),
                workspace.threads,
            )
        scheme.save(workspace.out)
        return info
