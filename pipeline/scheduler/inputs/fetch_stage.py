"""Give a user's files their digests."""

from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import ClassVar, Self

from pipeline.scheduler.results import Result
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store import Entry, is_local, open_source
from pipeline.store.artifact import Artifact, Blob, file_sha256
from pipeline.store.base import ChangedError
from pipeline.store.folder import explained, version_of


@dataclass(frozen=True)
class Fetched:
    commit: str | None = None  # of a hub repository


@dataclass(frozen=True)
class Fetch(Stage[Fetched]):
    """The one stage keyed by change markers instead of content: an unchanged file is never read again."""

    name: ClassVar[str] = "fetch"

    location: str
    files: tuple[Entry, ...]  # as listed, relative to `location`; the empty path is `location` itself
    commit: str | None = None
    # Local files stay where they are, unless workers on other machines will need them.
    copy_local_files: bool = field(default=False, metadata=NOT_IN_KEY)

    @property
    def is_local(self) -> bool:
        return is_local(self.location)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)

    def name_of(self, entry: Entry) -> str:
        return entry.path or PurePosixPath(self.location).name

    def local_blob(self, entry: Entry) -> Blob:
        file = Path(self.location, entry.path)
        with explained(file):
            return Blob(file_sha256(file), entry.size, str(file))

    def run(self, workspace: Workspace) -> Fetched:
        source = open_source(self.location, workspace.cache.buckets)
        for entry in self.files:
            if self.is_local:
                blob = self._read_local(entry, workspace)
            else:
                file = workspace.out / self.name_of(entry)
                sha256 = source.download(entry.path, file, entry.version)
                blob = Blob(sha256, file.stat().st_size, source.uri(entry.path))
            workspace.include(self.name_of(entry), blob)
        return Fetched(self.commit)

    def for_the_driver(self, *, workers_share_its_machine: bool) -> Self | None:
        """Only the driver is sure to see local files."""
        copy = self.copy_local_files or not workers_share_its_machine
        return replace(self, copy_local_files=copy) if self.is_local else None

    def foresee(self) -> Result[Fetched] | None:
        """Reading local files shows whether they were changed or only touched."""
        if not self.is_local:
            return None
        blobs = {self.name_of(entry): self.local_blob(entry) for entry in self.files}
        return Result(Artifact(blobs), Fetched())

    @property
    def subject(self) -> str:
        return self.location

    def _read_local(self, entry: Entry, workspace: Workspace) -> Blob:
        file = Path(self.location, entry.path)
        with explained(file):
            blob = workspace.cache.add_file(file) if self.copy_local_files else self.local_blob(entry)
            if version_of(file.stat()) != entry.version:
                raise ChangedError(f"{file} changed while it was being read")
        return blob
