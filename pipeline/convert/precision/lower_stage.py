"""Writing the graph that the backends of one dialect take, in one precision."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from pipeline.convert.engine.build_stage import module_paths
from pipeline.convert.precision.search.rehearse_stage import Audition
from pipeline.core.variants import Dialect, Precision
from pipeline.runtime.runners.traits import GRAPH_FILE
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.convert.precision.lowering import Form
    from pipeline.convert.validate.measure import Run


@dataclass(frozen=True)
class LayerAccount:
    """A row of layers.arrow."""

    layer: str
    op: str
    dtype: str
    range: float | None
    error: float | None
    reason: str | None


@dataclass(frozen=True)
class Lowered:
    quantized_share: float | None
    narrow_share: float | None
    passes: dict[str, int]
    layers: list[LayerAccount]
    lint: list[tuple[str, str]]  # the builders that each finding holds for, and its text
    warnings: list[str]
    rejection: str | None = None  # why the graph must not be published
    # These two are known to the recipe, and not to the stage.
    calibration_samples: int = 0
    style: str = ""


@dataclass(frozen=True)
class Lower(Stage[Lowered]):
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

    def run(self, workspace: Workspace) -> Lowered:
        from pipeline.convert.precision.lowering import AS_ASKED

        info = self._settled(workspace, self.audition) if self.audition else self._write(workspace, AS_ASKED)
        if self.dialect == "vulkan":
            info["lint"] = [("all", part) for part in _without_vulkan_kernel(workspace.out)]
        return msgspec.convert(info, Lowered)

    def _settled(self, workspace: Workspace, audition: Audition) -> dict[str, Any]:
        from pipeline.convert.precision.calibrate.statistics import Ranges
        from pipeline.convert.precision.quantize.scheme import Scheme
        from pipeline.convert.precision.search.settling import Settling

        with audition.load(workspace) as (rehearsal, goal):
            assert goal and self.ranges
            write, load = partial(self._write, workspace), partial(self._as_validated, workspace)
            settling = Settling(write, load, rehearsal, goal, Ranges.load(workspace.open(self.ranges)))
            scheme = Scheme.load(workspace.open(self.scheme)) if self.scheme else None
            return settling.settle(self.precision, scheme)

    def _write(self, workspace: Workspace, form: "Form") -> dict[str, Any]:
        from pipeline.convert.precision.calibrate.statistics import Ranges
        from pipeline.convert.precision.lowering import lower_model
        from pipeline.convert.precision.quantize.scheme import Scheme
        from pipeline.runtime.graph.storage import load_graph, save_graph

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
        from pipeline.runtime.runners.emulation import faithful_session
        from pipeline.runtime.runners.onnxruntime import Session

        if self.scheme and self.dialect == "onnxruntime":
            return Session(workspace.out, workspace.threads)
        return faithful_session(workspace.out, workspace.scratch, workspace.threads)


def _without_vulkan_kernel(graph: Path) -> list[str]:
    from pipeline.convert.engine.vulkan.compiling import unsupported_parts

    return unsupported_parts(graph / GRAPH_FILE, module_paths(graph))
