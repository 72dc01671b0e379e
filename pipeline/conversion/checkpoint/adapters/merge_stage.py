"""The stages that make a model of an adapter: which base it names, and the merge."""

from dataclasses import dataclass, field
from typing import ClassVar

from pipeline.conversion.checkpoint.adapters.settings import Settings, read_settings
from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class ReadAdapter(Stage[Settings]):
    """Refuses what cannot be merged, before any base is downloaded."""

    name: ClassVar[str] = "read-adapter"

    adapter: Artifact  # only its adapter_config.json
    location: str = field(default="", metadata=NOT_IN_KEY)

    def run(self, workspace: Workspace) -> Settings:
        return read_settings(workspace.open(self.adapter, shown_as=self.location))


@dataclass(frozen=True, kw_only=True)
class Merge(ModelStage[None]):
    """Writes the merged model's config.json and layout, and the tensors that differ from the base's."""

    name: ClassVar[str] = "adapt"
    libraries: ClassVar[tuple[str, ...]] = (*ModelStage.libraries, "peft", "tokenizers")

    adapter: Artifact  # `source` is its base
    bases_tokenizer: Artifact | None = None  # where `source` has the adapter's in its place
    adapter_location: str = field(default="", metadata=NOT_IN_KEY)

    def run(self, workspace: Workspace) -> None:
        from pipeline.conversion.checkpoint.adapters.merging import write_merged
        from pipeline.conversion.checkpoint.loading import torch_threads

        adapter = workspace.open(self.adapter, shown_as=self.adapter_location)
        replaced = workspace.open(self.bases_tokenizer, self.location) if self.bases_tokenizer else None
        with self.open_source(workspace) as base, torch_threads(workspace.threads):
            write_merged(base, adapter, replaced, workspace.out)
