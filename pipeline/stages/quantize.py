"""Choosing the layers to quantize and their scales, once for all the targets."""

from dataclasses import dataclass
from typing import Any

from pipeline.stages.base import Stage
from pipeline.stages.rehearse import Audition
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Precision


@dataclass(frozen=True)
class Quantize(Stage):
    name = "quantize"
    libraries = ("onnxruntime",)

    graph: Artifact
    statistics: Artifact
    audition: Audition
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
        with self.audition.load(workspace) as (rehearsal, goal):
            options = Options(FORMATS[self.precision], self.method, self.percentile, self.keep_float, goal)
            scheme, info = choose_scheme(model, statistics, rehearsal, options, workspace.threads)
        scheme.save(workspace.out)
        return info
