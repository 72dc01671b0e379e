"""Choosing the layers to quantize and their scales, once for all the targets."""

from dataclasses import dataclass
from typing import Any

from pipeline.stages.base import Stage
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Precision


@dataclass(frozen=True)
class Quantize(Stage):
    name = "quantize"
    libraries = ("onnxruntime",)

    graph: Artifact
    statistics: Artifact
    precision: Precision
    method: str
    percentile: float
    keep_float: tuple[str, ...]

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.graph.files import load_graph
        from pipeline.precision.formats import FORMATS
        from pipeline.precision.quantizer import plain_scheme
        from pipeline.precision.statistics import Statistics

        model = load_graph(workspace.open(self.graph))
        statistics = Statistics.load(workspace.open(self.statistics))
        method = "mse" if self.method == "auto" else self.method
        scheme = plain_scheme(
            model, statistics, FORMATS[self.precision], method, self.percentile, self.keep_float
        )
        scheme.save(workspace.out)
        return {} if scheme.layers else {"rejection": "No layer of the model can be quantized."}
