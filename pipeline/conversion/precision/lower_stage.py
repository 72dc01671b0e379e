"""Writing the graph that the backends of one dialect take, in one precision."""

from dataclasses import dataclass, replace

from pipeline.conversion.engine.dialects import get_dialect
from pipeline.conversion.precision.lowered import Lowered
from pipeline.conversion.precision.search.rehearse_stage import Audition
from pipeline.core.variants import DialectName, Precision
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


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
    weights: Artifact | None = None  # in place of a scheme, where only they are quantized

    def run(self, workspace: Workspace) -> Lowered:
        from pipeline.conversion.precision.calibrate.statistics import Ranges
        from pipeline.conversion.precision.lowering import AS_ASKED, Form, Written, lower_model, lower_weights
        from pipeline.conversion.precision.quantize.scheme import Scheme
        from pipeline.conversion.precision.search.settling import Settling
        from pipeline.runtime.graph.storage import load_graph, save_graph
        from pipeline.runtime.runners.emulation import faithful_session
        from pipeline.runtime.runners.onnxruntime import Session

        dialect = get_dialect(self.dialect)

        def numbers() -> tuple[Ranges, Scheme | None]:
            """Read anew each time, since lowering changes them."""
            ranges = Ranges.load(workspace.open(self.ranges)) if self.ranges else Ranges()
            return ranges, Scheme.load(workspace.open(self.scheme)) if self.scheme else None

        def write(form: Form) -> Written:
            model = load_graph(workspace.open(self.graph))
            (ranges, scheme), rest = numbers(), (self.keep_float, self.skip_passes, form)
            if self.weights:
                folder = workspace.open(self.weights)
                written = lower_weights(model, dialect, self.precision, ranges, folder, *rest)
            else:
                written = lower_model(model, dialect, self.precision, ranges, scheme, *rest)
            save_graph(model, workspace.out)
            return written

        def load() -> Session:
            if self.emulated:
                return faithful_session(workspace.out, workspace.scratch, workspace.threads)
            return Session(workspace.out, workspace.threads)

        if self.audition is None:
            lowered = write(AS_ASKED).lowered
        else:
            with self.audition.load(workspace) as (rehearsal, goal):
                assert goal
                ranges, scheme = numbers()
                settling = Settling(write, load, rehearsal, goal, ranges)
                lowered = (
                    settling.settle_beside_weights()
                    if self.weights
                    else settling.settle(self.precision, scheme)
                )
        return replace(lowered, lint=dialect.lint(workspace.out))
