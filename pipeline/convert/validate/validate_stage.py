"""Run the artifact itself, on its own hardware, against the reference."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field

from pipeline.convert.validate.check_stage import Evidence, Measured
from pipeline.convert.validate.latency import measure_latency_ms
from pipeline.core.backends import TRAITS
from pipeline.core.batches import read_batches
from pipeline.core.variants import BackendName
from pipeline.runtime.runners.registry import get_backend
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Validate(Stage[Measured]):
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

    def run(self, workspace: Workspace) -> Measured:

        laid_out_as_released = workspace.open(self.graph | self.built)
        with closing(get_backend(self.backend).open(laid_out_as_released, workspace.threads)) as runner:
            metrics = self.evidence.measure(workspace, runner)
            optimum = next(read_batches(workspace.open(self.evidence.inputs) / "shapes"))
            latency_ms = measure_latency_ms(runner, optimum.arrays)
        return Measured(metrics, runner.runs_on, latency_ms)
