"""Run the artifact itself, on its own hardware, against the reference."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from pipeline.backends.traits import TRAITS
from pipeline.stages.base import Stage
from pipeline.stages.check import Evidence
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.variants import BackendName


@dataclass(frozen=True)
class Validate(Stage):
    """Measures and does not judge, so that a changed tolerance runs nothing again."""

    name = "validate"

    backend: BackendName
    built: Artifact  # empty, or the graph again, where the graph is the artifact
    graph: Artifact
    signature: Artifact
    evidence: Evidence
    gpu: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)  # with `gpu`: the hardware that it proves

    def library_versions(self) -> dict[str, str | None]:
        # An engine names its runtime's version itself, and the driver may have no TensorRT.
        traits = TRAITS[self.backend]
        return {traits.module: traits.installed_version()} if traits.gpu == "none" else {}

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.backends.latency import measure_latency_ms
        from pipeline.backends.registry import get_backend
        from pipeline.tensors.batches import read_batches

        laid_out_as_released = workspace.open(self.graph | self.built)
        with closing(get_backend(self.backend).open(laid_out_as_released, workspace.threads)) as runner:
            metrics = self.evidence.measure(workspace, runner)
            optimum = next(read_batches(workspace.open(self.evidence.inputs) / "shapes"))
            latency_ms = measure_latency_ms(runner, optimum.arrays)
        return {"metrics": metrics, "latency_ms": latency_ms, "validated_on": runner.runs_on}
