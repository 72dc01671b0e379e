"""The stage that turns a model into an ONNX graph."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.models.source import Source
from pipeline.stages.model_stage import ModelStage, open_graph
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.tensors.signature import Signature

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True, kw_only=True)
class Export(ModelStage):
    """Writes an unoptimized `model.onnx` whose initializers have the names of the module's tensors."""

    name: ClassVar[str] = "export"
    libraries: ClassVar[tuple[str, ...]] = (*ModelStage.libraries, "onnx", "onnx-ir", "onnxscript")

    signature: Artifact
    outputs: tuple[str | int, ...] = ()

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.graph.files import save_graph

        signature = Signature.load(workspace.open(self.signature))
        with self.open_source(workspace) as source:
            model = self._graph(source, signature, workspace)
            save_graph(model, workspace.out)
        return {
            "outputs": [value.name for value in model.graph.outputs],
            "quantized": any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes()),
        }

    def _graph(self, source: Source, signature: Signature, workspace: Workspace) -> "ir.Model":
        from pipeline.models import onnx_file
        from pipeline.models.kinds import Kind, kind_of

        if kind_of(source) is Kind.ONNX:
            return onnx_file.load(source, signature, self.outputs)

        from pipeline.models.loading import load_network, torch_threads
        from pipeline.models.tracing import trace

        with torch_threads(workspace.threads):
            network = load_network(source, signature, self.outputs)
            return trace(network, signature, workspace.scratch, partial(open_graph, workspace=workspace))
