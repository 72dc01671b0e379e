"""Naming the operator at which the exporter's graph parts from the model."""

from dataclasses import dataclass
from typing import ClassVar

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.core.batches import BATCH_FOLDERS, read_batches
from pipeline.core.signature import Signature
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True, kw_only=True)
class FindExportFault(ModelStage[str]):
    """Returns a sentence or two for the variant's error, or nothing."""

    name: ClassVar[str] = "diagnose"
    libraries: ClassVar[tuple[str, ...]] = (*ModelStage.libraries, "onnxruntime")
    merges_adapter: ClassVar[bool] = True

    signature: Artifact
    exported: Artifact
    samples: Artifact  # validation/ and shapes/
    outputs: tuple[str | int, ...] = ()

    def run(self, workspace: Workspace) -> str:
        from pipeline.conversion.checkpoint.kinds import Kind, kind_of

        with self.open_source(workspace) as source:
            if kind_of(source) is Kind.ONNX:
                return ""
            from pipeline.conversion.checkpoint.loading import load_network, torch_threads
            from pipeline.conversion.graph.export.first_difference import explain_batches

            samples, signature = workspace.open(self.samples), Signature.load(workspace.open(self.signature))
            batches = (batch.arrays for part in BATCH_FOLDERS for batch in read_batches(samples / part))
            with torch_threads(workspace.threads):
                network = load_network(source, signature, self.outputs)
                found = explain_batches(workspace.open(self.exported), network, batches, workspace.scratch)
        return workspace.in_users_terms(found)
