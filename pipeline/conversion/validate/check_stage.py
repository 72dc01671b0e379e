"""Comparing a graph with the reference outputs."""

from contextlib import nullcontext
from dataclasses import dataclass

from pipeline.conversion.validate.measure import measure
from pipeline.core.batches import Run
from pipeline.runtime.judging.figures import Metrics
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Evidence:
    """What a variant is measured on. It holds no tolerance, so that a new one only judges again."""

    inputs: Artifact  # batches in validation/ and shapes/
    reference: Artifact  # the outputs for those batches
    logits: tuple[str, ...] = ()
    metric: Code | None = None
    keeps_answers: bool = False  # the stage then writes its outputs on the validation set, for the task

    def measure(self, workspace: Workspace, run: Run) -> Metrics:
        inputs, reference = workspace.open(self.inputs), workspace.open(self.reference)
        answers = workspace.out if self.keeps_answers else None
        with self.metric.load(workspace) if self.metric else nullcontext() as metric:
            return measure(run, inputs, reference, self.logits, metric, answers)


@dataclass(frozen=True)
class Measured:
    metrics: Metrics
    # Where the artifact itself ran:
    validated_on: str | None = None
    latency_ms: float | None = None


@dataclass(frozen=True)
class Check(Stage[Measured]):
    """Runs a lowered graph on the CPU, rounding wherever the graph says so."""

    name = "check"
    libraries = ("onnxruntime",)

    graph: Artifact
    evidence: Evidence

    def run(self, workspace: Workspace) -> Measured:
        from pipeline.runtime.runners.emulation import faithful_session

        session = faithful_session(workspace.open(self.graph), workspace.scratch, workspace.threads)
        return Measured(self.evidence.measure(workspace, session))
