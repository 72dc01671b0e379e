"""Measuring a release whose source is gone, on the samples that it carries."""

from dataclasses import dataclass

from pipeline.runtime.judging.figures import Figures
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Remeasure(Stage[dict[str, Figures]]):
    """Returns each output's figures on the largest golden case of real samples, if there is one."""

    name = "remeasure"
    libraries = ("onnxruntime",)

    graph: Artifact
    golden: Artifact

    def run(self, workspace: Workspace) -> dict[str, Figures]:
        from pipeline.runtime.golden_cases import read_case
        from pipeline.runtime.judging.replay import figures_on
        from pipeline.runtime.runners.emulation import faithful_session

        cases = map(read_case, sorted(workspace.open(self.golden).glob("*.json")))
        case = max((each for each in cases if not each.measured), key=lambda c: c.batch_size, default=None)
        if case is None:
            return {}
        run = faithful_session(workspace.open(self.graph), workspace.scratch, workspace.threads)
        return figures_on([case], [run(case.inputs)])
