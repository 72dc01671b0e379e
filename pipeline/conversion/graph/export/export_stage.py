"""The stages that turn a model into an ONNX graph: by a template that fine-tunes share, or by itself."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.core.wording import some_of
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    import onnx_ir as ir

CHECKPOINT_FOLDER = "checkpoint"  # in an exported graph: the source's files that it reads its weights from


@dataclass(frozen=True)
class Exported:
    quantized: bool = False
    warnings: list[str] = field(default_factory=list)
    declined: bool = False  # no template will do, so each checkpoint needs an `Export`


@dataclass(frozen=True, kw_only=True)
class _GraphStage(ModelStage[Exported]):
    libraries: ClassVar[tuple[str, ...]] = (*ModelStage.libraries, "onnx", "onnx-ir", "onnxscript")
    merges_adapter: ClassVar[bool] = True

    signature: Artifact
    outputs: tuple[str | int, ...] = ()

    def run(self, workspace: Workspace) -> Exported:
        signature = Signature.load(workspace.open(self.signature))
        with self.open_source(workspace) as source:
            return self.write(source, signature, workspace)

    def write(self, source: Source, signature: Signature, workspace: Workspace) -> Exported:
        raise NotImplementedError

    def save(
        self, model: "ir.Model", unused: dict[str, int], source: Source, workspace: Workspace
    ) -> Exported:
        """`unused` has the size of each weight that the graph leaves out."""
        from pipeline.conversion.graph.export.weight_places import find_weights
        from pipeline.runtime.graph.storage import save_graph

        places = find_weights(model, source.folder)
        for file in sorted({place.file.as_posix() for place in places.values()}):
            workspace.include(f"{CHECKPOINT_FOLDER}/{file}", self.source.files[file])
        elsewhere = {
            name: place._replace(file=CHECKPOINT_FOLDER / place.file) for name, place in places.items()
        }
        save_graph(model, workspace.out, elsewhere=elsewhere)
        left_out = f"{len(unused)} of the model's weights ({sum(unused.values()):,} values)"
        return Exported(
            quantized=any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes()),
            warnings=[f"The graph does not use {left_out}: {some_of(list(unused), 5)}."] if unused else [],
        )


@dataclass(frozen=True, kw_only=True)
class Export(_GraphStage):
    """Writes an unoptimized `model.onnx` whose initializers have the names of the module's tensors."""

    name: ClassVar[str] = "export"

    def write(self, source: Source, signature: Signature, workspace: Workspace) -> Exported:
        from pipeline.conversion.checkpoint.formats import onnx_file, onnx_opset
        from pipeline.conversion.checkpoint.kinds import Kind, kind_of

        if kind_of(source) is Kind.ONNX:
            model = onnx_file.load(source, signature, self.outputs)
            onnx_opset.lower_opset(model)
            return self.save(model, onnx_file.unused_weights(model), source, workspace)

        from pipeline.conversion.checkpoint.loading import load_network, torch_threads
        from pipeline.conversion.graph.export.tracing import trace
        from pipeline.conversion.graph.export.unused_weights import unused_weights

        with torch_threads(workspace.threads):
            network = load_network(source, signature, self.outputs)
            model = trace(network, signature, workspace.scratch)
            unused = unused_weights(model, network, signature)
        return self.save(model, unused, source, workspace)


@dataclass(frozen=True, kw_only=True)
class ExportTemplate(_GraphStage):
    """Exports an architecture without weights. `source` has only its configuration, if it has any."""

    name: ClassVar[str] = "export"

    def write(self, source: Source, signature: Signature, workspace: Workspace) -> Exported:
        from pipeline.conversion.checkpoint.loading import load_network, torch_threads
        from pipeline.conversion.graph.export.templates import NoTemplateError, write_template

        try:
            with torch_threads(workspace.threads):
                network = load_network(source, signature, self.outputs, with_weights=False)
                write_template(network, signature, workspace.out)
        except (NoTemplateError, ModelError) as reason:
            return _declined(reason)
        return Exported()


@dataclass(frozen=True, kw_only=True)
class Bind(_GraphStage):
    """Writes what `Export` would, without running the exporter, or else declines."""

    name: ClassVar[str] = "bind"

    template: Artifact

    def write(self, source: Source, signature: Signature, workspace: Workspace) -> Exported:
        from pipeline.conversion.checkpoint.loading import load_network, torch_threads
        from pipeline.conversion.graph.export.templates import NoTemplateError, bind
        from pipeline.conversion.graph.export.unused_weights import unused_weights

        with torch_threads(workspace.threads):
            try:
                network = load_network(source, signature, self.outputs)
                model = bind(workspace.open(self.template), network, signature, workspace.scratch)
            except (NoTemplateError, ModelError) as reason:
                return _declined(reason)
            unused = unused_weights(model, network, signature)
        return self.save(model, unused, source, workspace)


def _declined(reason: Exception) -> Exported:
    """Errors too are left to `Export`, which has both the code and the weights to explain them by."""
    print(f"This model needs an export of its own: {reason}")
    return Exported(declined=True)
