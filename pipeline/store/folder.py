"""A store in a local or shared folder."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG

from pipeline.errors import NotFoundError, StoreError
from pipeline.store.base import ChangedError, Entry, Store, copy_and_hash

_PARTIAL_SUFFIX = ".partial"
_LOCK_FILE = ".lock"
_REMEDIES = {
    errno.ENOSPC: "Free some space; `convert-fleet gc` removes old releases and cache.",
    errno.EDQUOT: "Raise the quota, or remove old releases and cache with `convert-fleet gc`.",
    errno.EACCES: "Give this user access, or choose another folder.",
    errno.EROFS: "Choose a folder that can be written.",
}


@contextmanager
def explained(location: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise NotFoundError(f"{location} does not exist", "Check the path.") from error
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the path.")
        raise StoreError(f"Cannot use {location}: {error.strerror}", remedy) from error


def version_of(status: os.stat_result) -> str:
    # The change time catches a copy that keeps the size and the modification time.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def copy_version(source: Path, version: str, file: Path) -> bool:
    """Copy a file without reading it here. False unless it had that version throughout."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if version_of(source.stat()) != version:
            return False
        shutil.copyfile(source, file)
        return version_of(source.stat()) == version
    except OSError:
        return False


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root

    def uri(self, path: str = "") -> str:
        return str(self.root / path)

    def folders(self, prefix: str = "") -> list[str]:
        folder = self.root / prefix
        with explained(folder):
            return (
                sorted(child.name for child in folder.iterdir() if child.is_dir()) if folder.is_dir() else []
            )

    def list(self, prefix: str = "") -> Iterator[Entry]:
        if entry := self.stat(prefix):
            yield entry
        else:
            with explained(self.root / prefix):
                yield from self._walk(prefix.rstrip("/"), frozenset())

    def _walk(self, prefix: str, ancestors: frozenset[Path]) -> Iterator[Entry]:
        folder = (self.root / prefix).resolve()
        if folder in ancestors:  # a link back up the tree
            return
        try:
            children = sorted(os.scandir(folder), key=lambda child: child.name)
        except (FileNotFoundError, NotADirectoryError):
            return
        for child in children:
            path = f"{prefix}/{child.name}" if prefix else child.name
            if child.is_dir():
                yield from self._walk(path, ancestors | {folder})
            elif not _is_private(child.name) and (entry := self.stat(path)):
                yield entry
            elif child.is_symlink():  # a broken link: reading it will say so, where skipping it would not
                yield Entry(path, 0, "broken", 0.0)

    def stat(self, path: str) -> Entry | None:
        with explained(self.root / path):
            try:
                status = (self.root / path).stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
        return (
            Entry(path, status.st_size, version_of(status), status.st_mtime)
            if S_ISREG(status.st_mode)
            else None
        )

    def read(self, path: str) -> bytes:
        with explained(self.root / path):
            return (self.root / path).read_bytes()

    def download(self, path: str, file: Path, version: str | None = None) -> str:
        with explained(self.root / path):
            source = (self.root / path).open("rb")
        with source, explained(file):
            sha256 = copy_and_hash(source, file)
            if version and version_of(os.fstat(source.fileno())) != version:
                raise ChangedError(f"{self.uri(path)} changed while it was being read")
        return sha256

    def write(self, path: str, data: bytes) -> None:
        with self._replacing(path) as partial:
            partial.write_bytes(data)

    def upload(self, file: Path, path: str, sha256: str | None = None) -> None:
        with self._replacing(path) as partial:
            shutil.copyfile(file, partial)

    @contextmanager
    def _replacing(self, path: str) -> Iterator[Path]:
        final = self.root / path
        partial = final.with_name(f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")
        with explained(final):
            final.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
                if not path.startswith("cache/"):  # the cache is checked by digest, so it may lose writes
                    with partial.open("rb") as written:
                        os.fsync(written.fileno())
                partial.replace(final)
            finally:
                partial.unlink(missing_ok=True)

    def update(self, path: str, change: Callable[[bytes | None], bytes | None]) -> None:
        with explained(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            lock = (self.root / _LOCK_FILE).open("a")
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            changed = change(self.read(path) if self.stat(path) else None)
            if changed is not None:
                self.write(path, changed)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            file = self.root / path
            with explained(file):
                file.unlink(missing_ok=True)
            with suppress(OSError):  # stops at the first folder that is not empty
                for folder in Path(path).parents[:-2]:
                    (self.root / folder).rmdir()

    def abandoned_writes(self, before: float) -> Iterator[str]:
        """What killed writers left behind. No listing shows it."""
        for file in self.root.rglob(f".*{_PARTIAL_SUFFIX}"):
            entry = self.stat(file.relative_to(self.root).as_posix())
            if entry and entry.modified < before:
                yield entry.path


def _is_private(name: str) -> bool:
    return name == _LOCK_FILE or (name.startswith(".") and name.endswith(_PARTIAL_SUFFIX))
