"""The clean-up of an exported graph, which all of a model's variants share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.core.signature import Axis, OutputSpec, dims_in
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Rewritten:
    passes: dict[str, int]  # how many places each one changed
    outputs: tuple[OutputSpec, ...]


@dataclass(frozen=True)
class Rewrite(Stage[Rewritten]):
    name = "rewrite"
    libraries = ("onnx", "onnx-ir", "onnxscript")

    graph: Artifact
    skip_passes: tuple[str, ...] = ()

    def run(self, workspace: Workspace) -> Rewritten:
        from pipeline.conversion.graph.passes.cleanup import clean_up
        from pipeline.runtime.graph.storage import load_graph, save_graph

        model = load_graph(workspace.open(self.graph))
        nodes_before = len(model.graph)
        counts = clean_up(model, self.skip_passes)
        save_graph(model, workspace.out)
        print(f"{nodes_before} nodes became {len(model.graph)}: {counts}")
        return Rewritten(counts, declared_outputs(model.graph))


def declared_outputs(graph: "ir.Graph") -> tuple[OutputSpec, ...]:
    input_dims = {str(dim) for value in graph.inputs for dim in value.shape or ()}

    def axis(dim: "int | ir.SymbolicDim") -> Axis | None:
        if isinstance(dim, int):
            return dim if dim > 0 else None
        return dim.value if dim.value and input_dims >= set(dims_in([dim.value])) else None

    return tuple(
        OutputSpec(
            str(value.name),
            value.dtype.numpy().name if value.dtype else None,
            None if value.shape is None else tuple(map(axis, value.shape)),
        )
        for value in graph.outputs
    )
