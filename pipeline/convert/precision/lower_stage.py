"""Writing the graph that the backends of one dialect take, in one precision."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from pipeline.convert.engine.dialects import get_dialect
from pipeline.convert.precision.lowered import Lowered
from pipeline.convert.precision.search.rehearse_stage import Audition
from pipeline.core.variants import DialectName, Precision
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.convert.precision.calibrate.statistics import Ranges
    from pipeline.convert.precision.lowering import Form, Written
    from pipeline.convert.precision.quantize.scheme import Scheme


@dataclass(frozen=True)
class Lower(Stage[Lowered]):
    name = "lower"
    libraries = ("onnx", "onnx-ir", "onnxscript", "onnxruntime")

    graph: Artifact
    dialect: DialectName
    precision: Precision
    emulated: bool  # how an audition runs the graph, which has to be how it will be judged
    ranges: Artifact | None = None
    scheme: Artifact | None = None
    keep_float: tuple[str, ...] = ()
    skip_passes: tuple[str, ...] = ()
    audition: Audition | None = None

    def run(self, workspace: Workspace) -> Lowered:
        from pipeline.convert.precision.lowering import AS_ASKED

        if self.audition:
            lowered = self._settled(workspace, self.audition)
        else:
            lowered = self._write(workspace, AS_ASKED).lowered
        return replace(lowered, lint=get_dialect(self.dialect).lint(workspace.out))

    def _settled(self, workspace: Workspace, audition: Audition) -> Lowered:
        from pipeline.convert.precision.search.settling import Settling
        from pipeline.runtime.runners.emulation import faithful_session
        from pipeline.runtime.runners.onnxruntime import Session

        def load() -> Session:
            if self.emulated:
                return faithful_session(workspace.out, workspace.scratch, workspace.threads)
            return Session(workspace.out, workspace.threads)

        with audition.load(workspace) as (rehearsal, goal):
            assert goal
            ranges, scheme = self._numbers(workspace)
            settling = Settling(partial(self._write, workspace), load, rehearsal, goal, ranges)
            return settling.settle(self.precision, scheme)

    def _write(self, workspace: Workspace, form: "Form") -> "Written":
        from pipeline.convert.precision.lowering import lower_model
        from pipeline.runtime.graph.storage import load_graph, save_graph

        model, dialect = load_graph(workspace.open(self.graph)), get_dialect(self.dialect)
        ranges, scheme = self._numbers(workspace)  # read anew, since lowering changes them
        written = lower_model(
            model, dialect, self.precision, ranges, scheme, self.keep_float, self.skip_passes, form
        )
        save_graph(model, workspace.out)
        return written

    def _numbers(self, workspace: Workspace) -> "tuple[Ranges, Scheme | None]":
        from pipeline.convert.precision.calibrate.statistics import Ranges
        from pipeline.convert.precision.quantize.scheme import Scheme

        ranges = Ranges.load(workspace.open(self.ranges)) if self.ranges else Ranges()
        return ranges, Scheme.load(workspace.open(self.scheme)) if self.scheme else None
