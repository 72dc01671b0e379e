"""The clean-up of an exported graph, which all of a model's variants share."""

from dataclasses import dataclass

from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Rewritten:
    passes: dict[str, int]  # how many places each one changed


@dataclass(frozen=True)
class Rewrite(Stage[Rewritten]):
    name = "rewrite"
    libraries = ("onnx", "onnx-ir", "onnxscript")

    graph: Artifact
    skip_passes: tuple[str, ...] = ()

    def run(self, workspace: Workspace) -> Rewritten:
        from pipeline.convert.graph.passes.cleanup import clean_up
        from pipeline.runtime.graph.storage import load_graph, save_graph

        model = load_graph(workspace.open(self.graph))
        nodes_before = len(model.graph)
        counts = clean_up(model, self.skip_passes)
        save_graph(model, workspace.out)
        print(f"{nodes_before} nodes became {len(model.graph)}: {counts}")
        return Rewritten(counts)
