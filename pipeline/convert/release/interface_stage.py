"""The stage that says what a graph gives its callers."""

from dataclasses import dataclass
from typing import Any

from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Interface(Stage[dict[str, Any]]):
    """Returns each output's `dtype` and `shape`, with null for what the graph does not declare.

    An axis is a size, or `x[0]` where it has the size of that axis of an input.
    """

    name = "interface"

    graph: Artifact  # its data file is not needed

    def run(self, workspace: Workspace) -> dict[str, Any]:
        import onnx

        from pipeline.core.filenames import GRAPH_FILE

        graph = onnx.load(workspace.open(self.graph) / GRAPH_FILE, load_external_data=False).graph
        input_axes: dict[str, str] = {}
        for value in sorted(graph.input, key=lambda value: value.name):
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if dim.dim_param:
                    input_axes.setdefault(dim.dim_param, f"{value.name}[{axis}]")
        outputs = {}
        for value in graph.output:
            tensor = value.type.tensor_type
            shape = [dim.dim_value or input_axes.get(dim.dim_param) for dim in tensor.shape.dim]
            outputs[value.name] = {
                "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
                "shape": shape if tensor.HasField("shape") else None,
            }
        return outputs
