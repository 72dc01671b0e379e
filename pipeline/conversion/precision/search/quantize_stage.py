"""Choosing the layers to quantize and their scales, once for all the targets whose kernels are alike."""

from dataclasses import dataclass

from pipeline.conversion.precision.lowered import Chosen
from pipeline.conversion.precision.search.rehearse_stage import Audition
from pipeline.core.precisions import Kernels
from pipeline.core.variants import Precision
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Quantize(Stage[Chosen]):
    name = "quantize"
    libraries = ("onnxruntime",)

    graph: Artifact
    statistics: Artifact
    audition: Audition
    precision: Precision
    kernels: Kernels
    method: str
    percentile: float
    keep_float: tuple[str, ...] = ()

    def run(self, workspace: Workspace) -> Chosen:
        from pipeline.conversion.precision.calibrate.statistics import Statistics
        from pipeline.conversion.precision.quantize.formats import FORMATS
        from pipeline.conversion.precision.search.choosing import SchemeOptions, choose_scheme
        from pipeline.runtime.graph.storage import load_graph

        model = load_graph(workspace.open(self.graph))
        statistics = Statistics.load(workspace.open(self.statistics))
        with self.audition.load(workspace) as (rehearsal, goal):
            options = SchemeOptions(
                FORMATS[self.precision], self.kernels, self.method, self.percentile, self.keep_float, goal
            )
            scheme, chosen = choose_scheme(model, statistics, rehearsal, options, workspace.threads)
        scheme.save(workspace.out)
        return chosen
