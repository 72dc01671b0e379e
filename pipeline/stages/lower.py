"""Writing the graph that the backends of one dialect take, in one precision."""

from dataclasses import dataclass
from typing import Any

from pipeline.stages.base import Stage
from pipeline.stages.quantize import Rehearsal
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Dialect, Precision

_SAMPLES_TRIED = 32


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
    rehearsal: Rehearsal | None = None

    def run(self, workspace: Workspace) -> dict[str, Any]:
        info = self._write(workspace, extra_rounding=True)
        if info["rounds_extra"] and not self._keeps_tolerance(workspace):
            print("Quantized convolution outputs would miss the tolerance, so they stay in float.")
            info = self._write(workspace, extra_rounding=False)
        return info

    def _write(self, workspace: Workspace, extra_rounding: bool) -> dict[str, Any]:
        from pipeline.graph.files import load_graph, save_graph
        from pipeline.precision.lowering import lower_model
        from pipeline.precision.scheme import Scheme
        from pipeline.precision.statistics import Ranges

        model = load_graph(workspace.open(self.graph))
        ranges = Ranges.load(workspace.open(self.ranges)) if self.ranges else Ranges()
        scheme = Scheme.load(workspace.open(self.scheme)) if self.scheme else None
        info = lower_model(
            model,
            self.dialect,
            self.precision,
            ranges,
            scheme,
            self.keep_float,
            self.skip_passes,
            extra_rounding,
        )
        save_graph(model, workspace.out)
        return info

    def _keeps_tolerance(self, workspace: Workspace) -> bool:
        """The CPU's integer convolutions round their outputs too, which the search did not allow for."""
        from pipeline.precision.trials import try_graph

        if self.rehearsal is None:
            return True
        with self.rehearsal.load(workspace) as (batches, rebatcher, goal):
            samples = rebatcher.batches(rebatcher.subset(batches, _SAMPLES_TRIED))
            outcome = try_graph(workspace.out, workspace.open(self.graph), samples, goal, workspace.threads)
            return outcome.is_safe(outcome.margin)
