"""The stage that gives a graph's file of weights another name, so that several can lie in one folder."""

from dataclasses import dataclass

from pipeline.core.filenames import GRAPH_FILE
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class RenameDataFile(Stage[None]):
    """Writes only `model.onnx`, which then looks for its weights in `data_file`."""

    name = "lower"
    libraries = ("onnx",)

    graph: Artifact  # its data file is not needed
    data_file: str

    def run(self, workspace: Workspace) -> None:
        import onnx

        model = onnx.load(workspace.open(self.graph) / GRAPH_FILE, load_external_data=False)
        for entry in (entry for weight in model.graph.initializer for entry in weight.external_data):
            if entry.key == "location":
                entry.value = self.data_file
        (workspace.out / GRAPH_FILE).write_bytes(model.SerializeToString())
