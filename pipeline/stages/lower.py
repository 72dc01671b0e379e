"""Writing the graph that the backends of one dialect take, in one precision."""

from dataclasses import dataclass
from typing import Any

from pipeline.stages.base import Stage
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Dialect, Precision


@dataclass(frozen=True)
class Lower(Stage):
    name = "lower"
    libraries = ("onnx", "onnx-ir", "onnxscript")

    graph: Artifact
    dialect: Dialect
    precision: Precision
    ranges: Artifact | None = None
    scheme: Artifact | None = None
    keep_float: tuple[str, ...] = ()
    skip_passes: tuple[str, ...] = ()

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.graph.files import load_graph, save_graph
        from pipeline.precision.lowering import lower_model
        from pipeline.precision.scheme import Scheme
        from pipeline.precision.statistics import Ranges

        model = load_graph(workspace.open(self.graph))
        ranges = Ranges.load(workspace.open(self.ranges)) if self.ranges else Ranges()
        scheme = Scheme.load(workspace.open(self.scheme)) if self.scheme else None
        info = lower_model(
            model, self.dialect, self.precision, ranges, scheme, self.keep_float, self.skip_passes
        )
        save_graph(model, workspace.out)
        return info
