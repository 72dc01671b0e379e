"""Writing the graph that the backends of one dialect take, in one precision."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.backends.traits import GRAPH_FILE
from pipeline.stages.base import Stage
from pipeline.stages.build import module_paths
from pipeline.stages.rehearse import Audition
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import Dialect, Precision

if TYPE_CHECKING:
    from pipeline.precision.lowering import Form
    from pipeline.validation.measure import Run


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
    audition: Audition | None = None

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.precision.lowering import AS_ASKED

        info = self._settled(workspace, self.audition) if self.audition else self._write(workspace, AS_ASKED)
        del info["narrowed"]  # every node's name: too much for a record
        if self.dialect == "vulkan":
            info["lint"] = [("all", part) for part in _without_vulkan_kernel(workspace.out)]
        return info

    def _settled(self, workspace: Workspace, audition: Audition) -> dict[str, Any]:
        from pipeline.precision.scheme import Scheme
        from pipeline.precision.settling import Settling
        from pipeline.precision.statistics import Ranges

        with audition.load(workspace) as (rehearsal, goal):
            assert goal and self.ranges
            write, load = partial(self._write, workspace), partial(self._as_validated, workspace)
            settling = Settling(write, load, rehearsal, goal, Ranges.load(workspace.open(self.ranges)))
            scheme = Scheme.load(workspace.open(self.scheme)) if self.scheme else None
            return settling.settle(self.precision, scheme)

    def _write(self, workspace: Workspace, form: "Form") -> dict[str, Any]:
        from pipeline.graph.files import load_graph, save_graph
        from pipeline.precision.lowering import lower_model
        from pipeline.precision.scheme import Scheme
        from pipeline.precision.statistics import Ranges

        model = load_graph(workspace.open(self.graph))
        ranges = Ranges.load(workspace.open(self.ranges)) if self.ranges else Ranges()
        scheme = Scheme.load(workspace.open(self.scheme)) if self.scheme else None
        info = lower_model(
            model, self.dialect, self.precision, ranges, scheme, self.keep_float, self.skip_passes, form
        )
        save_graph(model, workspace.out)
        return info

    def _as_validated(self, workspace: Workspace) -> "Run":
        """The CPU's integer kernels are judged themselves. Any other graph is run as `check` runs it."""
        from pipeline.backends.onnxruntime import Session
        from pipeline.precision.emulation import faithful_session

        if self.scheme and self.dialect == "onnxruntime":
            return Session(workspace.out, workspace.threads)
        return faithful_session(workspace.out, workspace.scratch, workspace.threads)


def _without_vulkan_kernel(graph: Path) -> list[str]:
    from pipeline.backends.vulkan.convert import unsupported_parts

    return unsupported_parts(graph / GRAPH_FILE, module_paths(graph))
