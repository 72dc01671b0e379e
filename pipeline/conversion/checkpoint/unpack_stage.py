"""The stages that make a whole source of a single file: an archive, or a file that names others."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from pipeline.conversion.checkpoint.formats import archives
from pipeline.conversion.checkpoint.locating import FileFormat, format_of, shard_names
from pipeline.scheduler.results import Info
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class _OneFileStage(Stage[Info]):
    source: Artifact
    location: str = field(default="", metadata=NOT_IN_KEY)

    def file(self, workspace: Workspace) -> Path:
        (name,) = self.source.files
        return workspace.open(self.source, shown_as=self.location) / name


@dataclass(frozen=True)
class Unpack(_OneFileStage[bool]):
    """Writes the files of a tar archive. Returns whether it is one: not every file named .tar is."""

    name: ClassVar[str] = "unpack"

    def run(self, workspace: Workspace) -> bool:
        file = self.file(workspace)
        if is_archive := archives.is_tar(file):
            archives.unpack(file, workspace.out)
        return is_archive


@dataclass(frozen=True)
class ListParts(_OneFileStage[list[str]]):
    """Returns the shards of an index, or the external data of an ONNX file, relative to it."""

    name: ClassVar[str] = "list-parts"

    def run(self, workspace: Workspace) -> list[str]:
        from pipeline.conversion.checkpoint.formats.onnx_file import external_files

        file = self.file(workspace)
        return shard_names(file) if format_of(file) is FileFormat.SHARD_INDEX else external_files(file)
