"""Writing the graph that the backends of one dialect take, in one precision."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.backends.traits import GRAPH_FILE
from pipeline.stages.base import Stage
from pipeline.stages.build import module_paths
from pipeline.stages.quantize import Rehearsal
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Dialect, Precision

_SAMPLES_TRIED = 32


@dataclass(frozen=True)
class Lower(Stage):
    name = "lower"
    libraries = ("onnx", "onnx-ir", "onnxscript", "onnxruntime")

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
            info = self._write(workspace, extra_rounding=False)
            info["warnings"].append(
                "Some convolutions have int8 weights and run in float, no faster than in fp32: "
                "ONNX Runtime's integer kernel rounds their outputs, which would miss the tolerance."
            )
        if self.dialect == "vulkan":
            info["lint"] = [("all", part) for part in _without_vulkan_kernel(workspace.out)]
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


def _without_vulkan_kernel(graph: Path) -> list[str]:
    from pipeline.backends.vulkan.convert import unsupported_parts

    return unsupported_parts(graph / GRAPH_FILE, module_paths(graph))
