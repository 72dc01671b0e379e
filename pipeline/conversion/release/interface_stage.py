"""The stage that reads a graph's outputs, for a release whose manifest does not list them."""

from dataclasses import dataclass

from pipeline.conversion.graph.rewrite_stage import declared_outputs
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import OutputSpec
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Interface(Stage[tuple[OutputSpec, ...]]):
    name = "interface"

    graph: Artifact  # its data file is not needed

    def run(self, workspace: Workspace) -> tuple[OutputSpec, ...]:
        import onnx_ir as ir

        return declared_outputs(ir.load(workspace.open(self.graph) / GRAPH_FILE).graph)
