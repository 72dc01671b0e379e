"""A bounded cache of whole artifacts on one node's disk, shared by that node's workers.

Entries are folders of real files, since ONNX refuses external data behind a symbolic link. Entries that hold
the same large file share it by a hard link. A folder in use holds a shared lock, which dies with its process;
only unlocked folders are evicted.
"""

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipeline.scheduler.cache import Cache
from pipeline.store.artifact import Artifact, Blob
from pipeline.store.folder import explained

FOLDER_VARIABLE = "CONVERT_FLEET_NODE_CACHE"
DEFAULT_LIMIT_GB = 20
_MAX_ENTRIES = 1000
_WORTH_SHARING = 64 << 10  # bytes
_SEALED_NS = 10**18  # every cached file's modification time, so that a later write shows


class NodeCache:
    def __init__(self, root: Path, limit_bytes: int) -> None:
        self._entries = root / "artifacts"
        self._temporary = root / "temporary"
        self._index = root / "index"  # for each large file's digest, a link to the file in some entry
        self.folders = (self._entries, self._temporary, self._index)
        self._limit_bytes = limit_bytes
        with explained(root):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in self.folders:
                folder.mkdir(exist_ok=True)

    @classmethod
    def from_environment(cls) -> "NodeCache":
        limit_bytes = int(float(os.environ.get(f"{FOLDER_VARIABLE}_GB", DEFAULT_LIMIT_GB)) * 2**30)
        default = Path(tempfile.gettempdir()) / f"convert-fleet-{os.getuid()}"
        return cls(Path(os.environ.get(FOLDER_VARIABLE, default)), limit_bytes)

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        with ExitStack() as held:
            with _locked(self._temporary, fcntl.LOCK_SH), explained(self._temporary):  # keeps trim away
                folder = Path(tempfile.mkdtemp(dir=self._temporary))
                held.enter_context(_locked(folder, fcntl.LOCK_SH))
            held.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder

    @contextmanager
    def checkout(self, artifact: Artifact, cache: Cache) -> Iterator[Path]:
        """A folder with the artifact's files, each known to have its SHA-256 when it came to this node."""
        entry = self._entry(artifact)
        with _locked(entry, fcntl.LOCK_SH) as present:
            if present and all(_is_sealed(entry / path, blob) for path, blob in artifact.files.items()):
                os.utime(entry)
                yield entry
                return
        self._evict(entry)
        with self.temporary_folder() as parent:
            folder = parent / "files"
            folder.mkdir()
            for path, blob in artifact.files.items():
                if not self.link(blob, folder / path):
                    cache.download(blob, folder / path)
            with _locked(folder, fcntl.LOCK_SH):  # the lock moves with the folder
                yield self.adopt(artifact, folder)

    def link(self, blob: Blob, file: Path) -> bool:
        """Make `file` another name for this node's copy of the blob, if it has one."""
        if blob.size < _WORTH_SHARING:
            return False
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to((self._index / blob.sha256).resolve(strict=True))
        except OSError:
            return False
        if not (is_sound := _is_sealed(file, blob)):
            file.unlink()
        return is_sound

    def adopt(self, artifact: Artifact, folder: Path) -> Path:
        """Move a folder that holds the artifact into the cache if it can, and return where it now is."""
        try:
            for path in artifact.files:
                if (folder / path).stat().st_nlink == 1:  # sealing a shared file again could hide a write
                    os.utime(folder / path, ns=(_SEALED_NS, _SEALED_NS))
            entry = folder.rename(self._entry(artifact)) if artifact.files else folder
        except OSError:  # another worker was first, or some of the files never were on this node
            return folder
        for path, blob in artifact.files.items():
            if blob.size >= _WORTH_SHARING:
                with suppress(OSError):
                    (self._index / blob.sha256).unlink(missing_ok=True)
                    (self._index / blob.sha256).symlink_to((entry / path).absolute())
        return entry

    def forget(self, blob: Blob) -> None:
        """Stop sharing this node's copy, which is corrupt."""
        (self._index / blob.sha256).unlink(missing_ok=True)

    def trim(self) -> None:
        """Remove what dead workers left, then the least recently used entries until the rest fit."""
        with _locked(self._temporary, fcntl.LOCK_EX):
            for folder in self._temporary.iterdir():
                with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder, ignore_errors=True)
        sizes = {entry.name: int(entry.name.rpartition("-")[2]) for entry in os.scandir(self._entries)}
        total = sum(sizes.values())
        if total <= self._limit_bytes and len(sizes) <= _MAX_ENTRIES:
            return
        for name in sorted(sizes, key=self._last_used):
            if total <= self._limit_bytes and len(sizes) <= _MAX_ENTRIES * 0.9:
                break
            if self._evict(self._entries / name):
                total -= sizes.pop(name)
        for link in self._index.iterdir():
            if not link.exists():
                link.unlink(missing_ok=True)

    def _entry(self, artifact: Artifact) -> Path:
        return self._entries / f"{artifact.digest}-{artifact.size}"

    def _last_used(self, name: str) -> float:
        with suppress(FileNotFoundError):
            return (self._entries / name).stat().st_mtime
        return 0.0

    def _evict(self, entry: Path) -> bool:
        with _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB) as unused:
            if unused:
                shutil.rmtree(entry.rename(self._temporary / uuid.uuid4().hex), ignore_errors=True)
            return unused


def _is_sealed(file: Path, blob: Blob) -> bool:
    try:
        status = file.stat()
    except FileNotFoundError:
        return False
    return status.st_size == blob.size and status.st_mtime_ns == _SEALED_NS


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[bool]:
    """Whether the folder at that path is now locked."""
    with ExitStack() as held:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
            locked = os.path.samestat(os.fstat(descriptor), folder.stat())
        except (FileNotFoundError, BlockingIOError):
            locked = False
        yield locked
