"""The one interface over folders, buckets and hub repositories."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pipeline.core.errors import StoreError

CHUNK_BYTES = 1 << 20


class Entry(NamedTuple):
    path: str
    size: int
    version: str  # changes whenever the content does; not a digest
    modified: float  # epoch seconds


class LocalFile(NamedTuple):
    file: Path
    sha256: str


class ChangedError(StoreError):
    """A file was replaced between being listed and being read."""


class Readable(ABC):
    """Paths are relative to the root and use `/`. The empty path is the root itself."""

    @abstractmethod
    def uri(self, path: str = "") -> str: ...

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[Entry]:
        """Every file at or under `prefix`, which is a whole file or folder name."""

    @abstractmethod
    def download(self, path: str, file: Path, version: str | None = None) -> str:
        """Stream one whole version of a file to disk and return its SHA-256."""


class Store(Readable):
    has_atomic_folders = False  # whether the files of `add_folder` appear all at once

    @property
    def gone(self) -> StoreError | None:
        """Why this process has given up waiting for the store, if it has."""
        return None

    @abstractmethod
    def folders(self, prefix: str = "") -> Sequence[str]:
        """The sorted names of the folders directly under `prefix`."""

    def scan(self, prefix: str) -> Iterator[Entry]:
        """What a folder itself holds: unfinished writes too, and each link in place of what it leads to."""
        return self.list(prefix)

    def is_linked(self, path: str) -> bool:
        """Whether the path is a symbolic link, or leads through one."""
        return False

    @abstractmethod
    def now(self) -> float:
        """The time by the clock that sets `Entry.modified`, at most a second behind."""

    @abstractmethod
    def sha256(self, path: str) -> str: ...

    @abstractmethod
    def stat(self, path: str) -> Entry | None: ...

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Atomic, as is every write: a reader sees the old content or the new."""

    @abstractmethod
    def upload(self, file: Path, path: str, sha256: str | None = None) -> None:
        """With the file's `sha256`, a store that checks what arrives need not hash the file again."""

    def add_folder(self, path: str, files: Mapping[str, bytes | LocalFile]) -> None:
        """Make a folder that does not exist yet. A store with no atomic folders writes the files in order."""
        for name, content in files.items():
            if isinstance(content, bytes):
                self.write(f"{path}/{name}", content)
            else:
                self.upload(content.file, f"{path}/{name}", content.sha256)

    def copy(self, source: str, path: str, sha256: str) -> bool:
        """Copy within the store, without sending the file. False unless the store vouches for `sha256`."""
        return False

    @abstractmethod
    def update(self, path: str, change: Callable[[bytes | None], bytes | None]) -> None:
        """Replace a file by `change(its content)` with no other update in between.

        `change` gets None for a missing file, returns None to leave it alone, and may be called again.
        """

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Files that are already gone are no error."""

    def tidy(self, path: str) -> None:
        """Remove the unfinished writes directly in a folder that nobody writes to, and it too if empty."""
        return

    def exclusively(self) -> AbstractContextManager[None]:
        """Wait for others who asked the same, where the store can lock."""
        return nullcontext()


def copy_and_hash(source: BinaryIO, file: Path) -> str:
    digest = hashlib.sha256()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as sink:
        while chunk := source.read(CHUNK_BYTES):
            digest.update(chunk)
            sink.write(chunk)
    return digest.hexdigest()


def is_within(path: str, prefix: str) -> bool:
    return not prefix or path == prefix or path.startswith(f"{prefix}/")
