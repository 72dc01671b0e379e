"""A store in a local or shared folder."""

import errno
import fcntl
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from stat import S_ISREG

from pipeline.core.errors import NotFoundError, StoreError
from pipeline.store.artifact import file_sha256
from pipeline.store.base import ChangedError, Entry, LocalFile, Store, copy_and_hash

UNFINISHED_WRITE = re.compile(r"\.[0-9a-f]{32}\.partial")
_PARTIAL_SUFFIX = ".partial"
_LOCK_FILE = ".lock"
_REMEDIES = {
    errno.ENOSPC: "Free some space on that disk.",
    errno.EDQUOT: "Raise the quota, or free some space.",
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
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy += _other_way_to_room(location)
        raise StoreError(f"Cannot use {location}: {error.strerror}", remedy) from error


def _other_way_to_room(location: Path) -> str:
    tops = (folder for folder in location.parents if folder.name in ("models", "cache", "runs"))
    if any(top.with_name("runs").is_dir() for top in tops):  # in an output
        return " `convert-fleet gc` removes old releases and cache."
    # Not `gettempdir`, which writes a file to try each folder.
    for variable, default in (("CONVERT_FLEET_NODE_CACHE", None), ("TMPDIR", "/tmp")):
        if (folder := os.environ.get(variable, default)) and location.is_relative_to(folder):
            return f" Or point {variable} at a larger disk."
    return ""


def version_of(status: os.stat_result) -> str:
    # The change time catches a copy that keeps the size and the modification time.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


class FolderStore(Store):
    has_atomic_folders = True

    def __init__(self, root: Path) -> None:
        self.root = root

    def uri(self, path: str = "") -> str:
        return str(self.root / path)

    def folders(self, prefix: str = "") -> list[str]:
        folder = self.root / prefix
        with explained(folder):
            children = folder.iterdir() if folder.is_dir() else ()
            return sorted(child.name for child in children if child.is_dir())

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

    def scan(self, prefix: str) -> Iterator[Entry]:
        for parent, folders, files in os.walk(self.root / prefix):
            folders.sort()
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for file in (Path(parent, name) for name in sorted(files + links)):
                with explained(file), suppress(FileNotFoundError, PermissionError):
                    yield _entry(file.relative_to(self.root).as_posix(), file.lstat())

    def is_linked(self, path: str) -> bool:
        return os.path.realpath(self.root / path) != str(Path(os.path.realpath(self.root), path))

    def now(self) -> float:
        # A file server dates a new file by its own clock.
        with (
            suppress(OSError),
            tempfile.TemporaryFile(dir=self.root, prefix=".", suffix=_PARTIAL_SUFFIX) as new,
        ):
            return os.fstat(new.fileno()).st_mtime
        return time.time()  # the folder is yet to be made, or may only be read

    def sha256(self, path: str) -> str:
        with explained(self.root / path):
            return file_sha256(self.root / path)

    def stat(self, path: str) -> Entry | None:
        with explained(self.root / path):
            try:
                status = (self.root / path).stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
        return _entry(path, status) if S_ISREG(status.st_mode) else None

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

    def add_folder(self, path: str, files: Mapping[str, bytes | LocalFile]) -> None:
        # The copies are gathered only when all are whole: a server may take any folder for a model.
        final = self.root / path
        gathered, copies = _unfinished_beside(final), {name: _unfinished_beside(final) for name in files}
        with explained(final):
            final.parent.mkdir(parents=True, exist_ok=True)
            try:
                for name, content in files.items():
                    if isinstance(content, bytes):
                        copies[name].write_bytes(content)
                    else:
                        shutil.copyfile(content.file, copies[name])
                    _flush(copies[name])
                for name, copy in copies.items():
                    (gathered / name).parent.mkdir(parents=True, exist_ok=True)
                    copy.replace(gathered / name)
                gathered.replace(final)
            finally:
                for unfinished in (gathered, *copies.values()):
                    _remove(unfinished)

    @contextmanager
    def _replacing(self, path: str) -> Iterator[Path]:
        final = self.root / path
        partial = _unfinished_beside(final)
        with explained(final):
            final.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
                if not path.startswith("cache/"):  # the cache is checked by digest, so it may lose writes
                    _flush(partial)
                partial.replace(final)
            finally:
                partial.unlink(missing_ok=True)

    def update(self, path: str, change: Callable[[bytes | None], bytes | None]) -> None:
        with self._locked(_LOCK_FILE, os.O_WRONLY | os.O_CREAT):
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

    def tidy(self, path: str) -> None:
        folder = self.root / path
        with explained(folder):
            for child in folder.glob(f".*{_PARTIAL_SUFFIX}"):
                if UNFINISHED_WRITE.fullmatch(child.name):
                    _remove(child)
        if path:
            with suppress(OSError):
                folder.rmdir()

    def exclusively(self) -> AbstractContextManager[None]:
        return self._locked("", os.O_RDONLY)

    @contextmanager
    def _locked(self, path: str, flags: int) -> Iterator[None]:
        with ExitStack() as held:
            with explained(self.root):
                self.root.mkdir(parents=True, exist_ok=True)
                held.callback(os.close, descriptor := os.open(self.root / path, flags, 0o666))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield


def _entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, version_of(status), status.st_mtime)


def _unfinished_beside(final: Path) -> Path:
    return final.with_name(f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")


def _flush(file: Path) -> None:
    with file.open("rb") as written:
        os.fsync(written.fileno())


def _remove(unfinished: Path) -> None:
    if unfinished.is_dir():
        shutil.rmtree(unfinished)
    else:
        unfinished.unlink(missing_ok=True)


def _is_private(name: str) -> bool:
    return name == _LOCK_FILE or (name.startswith(".") and name.endswith(_PARTIAL_SUFFIX))
