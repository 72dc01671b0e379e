"""The stage that tells from a data folder's names where its labels are."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.conversion.data.records import FileSource, LabelPlace, folded
from pipeline.conversion.data.samples_stage import DataStage
from pipeline.core.errors import ModelError
from pipeline.scheduler.inputs.fetch_stage import Subset
from pipeline.scheduler.stage import NOT_IN_KEY
from pipeline.scheduler.workspace import Workspace
from pipeline.store import Entry

_TABLES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
_FOLDERS = ("folders", "folder")
_MAY_BE_FOLDERS = (*_FOLDERS, "label", "labels", "class")  # as image data sets call that column


@dataclass(frozen=True)
class Found:
    files: int = 0  # that hold samples, of which only some may be fetched
    class_level: int | None = None  # the part of a file's path that names its class
    class_folders: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    found: Found
    label_files: Subset | None = None


@dataclass(frozen=True)
class FindLabels(DataStage[Finding]):
    """Reads no file. Labels that are not in the samples' own files are beside them, or are their folders."""

    name = "labels"

    names_and_sizes: str  # the digest of all that is used of `entries`
    entries: tuple[Entry, ...] = field(metadata=NOT_IN_KEY)
    uri: str = field(metadata=NOT_IN_KEY)
    place: LabelPlace
    reads_labels: bool

    def run(self, workspace: Workspace) -> Finding:
        from pipeline.conversion.data.readers.labelling import Labelling
        from pipeline.conversion.data.readers.selection import select

        source = FileSource(Path(), self.uri)
        position_of = {Path(entry.path): position for position, entry in enumerate(self.entries)}
        files = source.named(position_of)
        selection = select(source, files, self.encoder(workspace).reading(1, Labelling(self.place)))
        paths = [file.path for file in selection.files]
        found = Found(len(paths))
        if not self.reads_labels or not self.place.columns:
            return Finding(found)
        name, others = folded(self.place.columns[0]), sorted({file.path for file in files} - set(paths))
        beside = [path for path in others if self.place.holds(path)]
        if selection.is_media and not beside:
            stems = ("metadata", "labels", name)
            beside = [
                path for path in others if folded(path.stem) in stems and path.suffix.lower() in _TABLES
            ]
        if beside and name not in _FOLDERS:
            return Finding(found, Subset(tuple(position_of[path] for path in beside)))
        if name in _FOLDERS or selection.is_media:
            try:
                return Finding(self._class_folders(name, paths))
            except ModelError:
                if self.place.is_scored:
                    raise
        return Finding(found)

    def _class_folders(self, name: str, paths: list[Path]) -> Found:
        """The one level at which the folders differ."""
        remedy = (
            "Put each class in a folder of its own, or name a table of labels: `data: {labels: labels.csv}`."
        )
        if name not in _MAY_BE_FOLDERS:
            raise ModelError(
                f"{self.uri} has no table with a column '{self.place.columns[0]}'",
                "Add a metadata.csv with it and file_name. For class folders, write `labels: folders`.",
            )
        folders = {path.parts[:-1] for path in paths}
        shallowest = min(paths, key=lambda path: len(path.parts))
        if len(shallowest.parts) == 1:
            raise ModelError(
                f"{self.uri.rstrip('/')}/{shallowest} is in no folder that names its class", remedy
            )
        levels = [
            sorted({parts[at] for parts in folders if at < len(parts)})
            for at in range(max(map(len, folders)))
        ]
        varying = [at for at, names in enumerate(levels) if len(names) > 1] or [len(shallowest.parts) - 2]
        if len(varying) > 1 or varying[0] >= len(shallowest.parts) - 1:
            examples = " or ".join(", ".join(levels[at][:3]) for at in varying[:2])
            raise ModelError(
                f"It is not clear which folders of {self.uri} are the classes, such as {examples}",
                "Point the data at the folder that holds one folder of files for each class.",
            )
        return Found(len(paths), varying[0], tuple(levels[varying[0]]))
