"""Comparing a graph with the reference outputs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.core.batches import Arrays


@dataclass(frozen=True)
class Evidence:
    """What a variant is measured on. It holds no tolerance, so that a new one only judges again."""

    inputs: Artifact  # batches in validation/ and shapes/
    reference: Artifact  # the outputs for those batches
    logits: tuple[str, ...] = ()
    metric: Code | None = None

    def measure(self, workspace: Workspace, run: "Callable[[Arrays], Arrays]") -> dict[str, Any]:
        from pipeline.convert.validate.measure import measure

        inputs, reference = workspace.open(self.inputs), workspace.open(self.reference)
        with self.metric.load(workspace) if self.metric else nullcontext() as metric:
            return msgspec.to_builtins(measure(run, inputs, reference, self.logits, metric))


@dataclass(frozen=True)
class Check(Stage):
    """Runs a lowered graph on the CPU, rounding wherever the graph says so."""

    name = "check"
    libraries = ("onnxruntime",)

    graph: Artifact
    evidence: Evidence

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.core.batches import remembering_first
        from pipeline.runtime.runners.emulation import faithful_session

        session = faithful_session(workspace.open(self.graph), workspace.scratch, workspace.threads)
        return {"metrics": self.evidence.measure(workspace, remembering_first(session))}
