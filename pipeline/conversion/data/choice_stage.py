"""The stages that tell which files of a data folder are read, so that no others are fetched."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.conversion.data.readers.spread import spread
from pipeline.conversion.data.records import FileSource, LabelPlace
from pipeline.conversion.data.samples_stage import DataStage
from pipeline.core.errors import ModelError
from pipeline.scheduler.inputs.fetch_stage import Subset
from pipeline.scheduler.stage import NOT_IN_KEY
from pipeline.scheduler.workspace import Workspace
from pipeline.store import Entry
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Choice:
    to_read: Subset
    strays: int
    # Enough in place of `to_read`, if each of these files turns out to hold one sample.
    smallest_and_largest: Subset | None = None
    drawn: Subset | None = None


@dataclass(frozen=True)
class ChooseFiles(DataStage[Choice]):
    """Reads no file. Where each is one sample, it draws those that reading them all would give."""

    names_and_sizes: str  # the digest of all that is used of `entries`
    limit: int
    entries: tuple[Entry, ...] = field(metadata=NOT_IN_KEY)
    uri: str = field(metadata=NOT_IN_KEY)
    labels: LabelPlace

    def run(self, workspace: Workspace) -> Choice:
        from pipeline.conversion.data.readers.labelling import Labelling
        from pipeline.conversion.data.readers.selection import select

        reading = self.encoder(workspace).reading(self.limit, Labelling(self.labels))
        source = FileSource(Path(), self.uri)
        position_of = {Path(entry.path): position for position, entry in enumerate(self.entries)}
        files = source.named(position_of)
        selection = select(source, files, reading)
        positions = [position_of[file.path] for file in selection.files]
        strays = selection.strays
        drawn = Subset(tuple(positions[number] for number in spread(len(positions), self.limit)))
        if selection.is_media or len(positions) <= self.limit:
            return Choice(drawn, strays)
        whole_kind = Subset(suffixes=selection.suffixes)
        # A file that is alone, or is named after an input, is not read as one of many.
        inputs = {f"{spec.name}.npy" for spec in reading.layout.signature.inputs}
        if self.limit == 1 or any(file.path.name in inputs for file in selection.files):
            return Choice(whole_kind, strays)
        by_size = sorted(positions, key=lambda position: self.entries[position].size)
        return Choice(whole_kind, strays, Subset((by_size[0], by_size[-1])), drawn)


@dataclass(frozen=True)
class HoldOneSampleEach(DataStage[bool]):
    drawn: Artifact
    uri: str = field(metadata=NOT_IN_KEY)
    labels: LabelPlace

    def run(self, workspace: Workspace) -> bool:
        from pipeline.conversion.data.readers.labelling import Labelling
        from pipeline.conversion.data.readers.selection import select

        source = FileSource(workspace.open(self.drawn), self.uri)
        files = source.files()
        reading = self.encoder(workspace).reading(len(files), Labelling(self.labels))
        parts = select(source, files, reading).parts(reading)
        if any(part.size != 1 for part in parts):
            return False
        with suppress(ModelError):  # a bad sample is a fault only if it is taken
            return all(list(part.read([0])) for part in parts)  # a row may have no text
        return True
