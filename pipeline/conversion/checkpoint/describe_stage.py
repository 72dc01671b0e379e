"""The stage that says what a model takes, and how raw data becomes that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.core.signature import Signature
from pipeline.core.tasks import Generating, folder_of
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Dim, Input, Preprocess


@dataclass(frozen=True)
class Described:
    signatures: dict[str, Signature]  # of each graph, whose files are under `folder_of(graph)`
    task: Generating | None = None  # of a model that generates


@dataclass(frozen=True, kw_only=True)
class Describe(ModelStage[Described]):
    """Writes each graph's `signature/` and `assets/`, and a folder's `architecture/`.

    It reads no weights, so `source` may leave them out, and fine-tunes then share one result.
    """

    name: ClassVar[str] = "describe"
    libraries: ClassVar[tuple[str, ...]] = ("transformers", "tokenizers")

    inputs: Mapping[str, Input] = field(default_factory=dict)
    dims: tuple[Mapping[str, Dim], ...] = ()
    inherited_dims: tuple[str, ...] = ()
    preprocess: Preprocess | None = None  # its `tokenizer` is not read: the files are below
    tokenizer: Artifact | None = None

    def run(self, workspace: Workspace) -> Described:
        from pipeline.conversion.checkpoint.describing import describe_graphs, task_of
        from pipeline.conversion.checkpoint.description import Overrides
        from pipeline.conversion.checkpoint.formats.architecture import write_architecture
        from pipeline.conversion.checkpoint.kinds import FOLDER_KINDS, kind_of

        tokenizer = (
            workspace.open(self.tokenizer, shown_as="preprocess.tokenizer") if self.tokenizer else None
        )
        overrides = Overrides(self.inputs, self.dims, self.preprocess, tokenizer, self.inherited_dims)
        with self.open_source(workspace) as source:
            task = task_of(source, overrides)
            signatures = describe_graphs(source, overrides, task, workspace.out)
            for graph, signature in signatures.items():
                signature.save(workspace.out / folder_of(graph) / "signature")
            if kind_of(source) in FOLDER_KINDS:
                write_architecture(source, workspace.out / "architecture")
        return Described(signatures, task)
