"""Run the artifact itself, on its own hardware, against the reference."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field

from pipeline.conversion.speed.latency import clock_for, latencies_ms
from pipeline.conversion.validate.check_stage import Evidence, Measured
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
        return TRAITS[self.backend].versions_that_run_it()

    def run(self, workspace: Workspace) -> Measured:
        backend, laid_out_as_released = get_backend(self.backend), workspace.open(self.graph | self.built)
        optimum = next(read_batches(workspace.open(self.evidence.inputs) / "shapes"))
        clock = clock_for(self.backend)
        is_threaded = TRAITS[self.backend].runs_on_cpu and workspace.threads > 1  # the clock sees one thread
        with closing(backend.open(laid_out_as_released, workspace.threads)) as runner:
            metrics = self.evidence.measure(workspace, runner)
            if not is_threaded:
                [latency_ms] = latencies_ms([runner], optimum.arrays, clock, is_warm=True)
        if is_threaded:
            with closing(backend.open(laid_out_as_released, threads=1)) as alone:
                [latency_ms] = latencies_ms([alone], optimum.arrays, clock)
        return Measured(metrics, runner.runs_on, latency_ms)
