"""Rounding a graph's weights, once for all targets."""

from dataclasses import dataclass
from functools import partial

from pipeline.conversion.precision.lowered import Chosen
from pipeline.conversion.precision.search.aim import Aim, load_goal
from pipeline.core.batches import read_batches
from pipeline.core.labels import read_labels
from pipeline.core.precisions import PRECISIONS
from pipeline.core.signature import Signature
from pipeline.core.tolerance import Limits
from pipeline.core.variants import Precision
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class RoundWeights(Stage[Chosen]):
    name = "quantize"
    libraries = ("onnxruntime",)

    graph: Artifact
    signature: Artifact
    ranges: Artifact
    samples: Artifact
    precision: Precision
    keep_float: tuple[str, ...] = ()
    tolerance: Limits | None = None  # without one there is no search
    logits: tuple[str, ...] = ()
    metric: Code | None = None
    is_alone: bool = True  # whether it is the model's only graph
    aim: Aim | None = None
    labels: Artifact | None = None  # of `samples`

    def run(self, workspace: Workspace) -> Chosen:
        from pipeline.conversion.precision.blocks.choosing import WeightOptions, round_weights
        from pipeline.conversion.precision.calibrate.statistics import Ranges
        from pipeline.conversion.precision.rebatch import Rebatcher
        from pipeline.conversion.precision.search.rehearsal import with_labels
        from pipeline.runtime.graph.storage import load_graph

        samples = workspace.open(self.samples)
        rebatcher = Rebatcher(Signature.load(workspace.open(self.signature)))
        labels = read_labels(workspace.open(self.labels)) if self.labels else ()
        labelled = partial(with_labels, origin=read_batches(samples), labels=labels, rebatcher=rebatcher)
        with load_goal(workspace, self.tolerance, self.logits, self.metric, self.aim) as goal:
            return round_weights(
                load_graph(workspace.open(self.graph)),
                Ranges.load(workspace.open(self.ranges)),
                read_batches(samples),
                rebatcher,
                labelled,
                WeightOptions(
                    PRECISIONS[self.precision], self.keep_float, goal, self.is_alone, workspace.threads
                ),
                workspace.out,
                workspace.scratch,
            )
