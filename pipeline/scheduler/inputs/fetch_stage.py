"""Give a user's files their digests."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import ClassVar, Self

from pipeline.scheduler.results import Result
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store import Entry, is_local, open_source
from pipeline.store.artifact import Artifact, Blob, digest_of, file_sha256
from pipeline.store.base import ChangedError
from pipeline.store.folder import explained, version_of


@dataclass(frozen=True)
class Fetched:
    commit: str | None = None  # of a hub repository


@dataclass(frozen=True)
class Subset:
    """Of a listing: the files at these positions, and those with one of these lower-case suffixes."""

    positions: tuple[int, ...] = ()
    suffixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fetch(Stage[Fetched]):
    """The one stage keyed by change markers instead of content: an unchanged file is never read again.

    Many models may share one, so whatever goes through all its files is worked out once.
    """

    name: ClassVar[str] = "fetch"

    location: str
    # As listed, relative to `location`; the empty path is `location` itself. `key_parts` adds their digest.
    files: tuple[Entry, ...] = field(metadata=NOT_IN_KEY)
    commit: str | None = None
    # Local files stay where they are, unless workers on other machines will need them.
    copy_local_files: bool = field(default=False, metadata=NOT_IN_KEY)
    purpose: str = field(default="", metadata=NOT_IN_KEY)  # of a subset, which has retries of its own

    @property
    def is_local(self) -> bool:
        return is_local(self.location)

    @cached_property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)

    @cached_property
    def digest_of_names_and_sizes(self) -> str:
        return digest_of([(entry.path, entry.size) for entry in self.files])

    @cached_property
    def _digest_of_markers(self) -> str:
        return digest_of(self.files)

    @cached_property
    def _subsets(self) -> dict[tuple[Subset, str], Self]:
        return {}

    def key_parts(self) -> dict[str, str]:
        return super().key_parts() | {"files": self._digest_of_markers}

    def only(self, subset: Subset, purpose: str) -> Self:
        if (subset, purpose) not in self._subsets:
            positions = set(subset.positions)
            files = tuple(
                entry
                for position, entry in enumerate(self.files)
                if position in positions or entry.path.lower().endswith(subset.suffixes)
            )
            self._subsets[subset, purpose] = replace(self, files=files, purpose=purpose)
        return self._subsets[subset, purpose]

    def includes(self, other: "Fetch") -> bool:
        return self.location == other.location and set(other.files) <= set(self.files)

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
        return f"{self.location} {self.purpose}"

    @property
    def files_listed(self) -> int:
        return len(self.files)

    def _read_local(self, entry: Entry, workspace: Workspace) -> Blob:
        file = Path(self.location, entry.path)
        with explained(file):
            blob = workspace.cache.add_file(file) if self.copy_local_files else self.local_blob(entry)
            if version_of(file.stat()) != entry.version:
                raise ChangedError(f"{file} changed while it was being read")
        return blob
