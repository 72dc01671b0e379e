"""A bounded cache of whole artifacts on one node's disk, shared by that node's workers.

Entries are folders of real files, since ONNX refuses external data behind a link. A folder in use holds a
shared lock, which dies with its process; only unlocked folders are evicted.
"""

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipeline.store.artifact import Artifact
from pipeline.store.cache import Cache
from pipeline.store.folder import explained

DEFAULT_LIMIT_GB = 20
_MAX_ENTRIES = 1000
_SEALED_NS = 10**18  # every cached file's modification time, so that a later write shows


class NodeCache:
    def __init__(self, root: Path, limit_bytes: int) -> None:
        self._entries = root / "artifacts"
        self._temporary = root / "temporary"
        self._limit_bytes = limit_bytes
        with explained(root):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._entries.mkdir(exist_ok=True)
            self._temporary.mkdir(exist_ok=True)

    @classmethod
    def from_environment(cls) -> "NodeCache":
        default = Path(tempfile.gettempdir()) / f"convert-fleet-{os.getuid()}"
        limit_gb = float(os.environ.get("CONVERT_FLEET_NODE_CACHE_GB", DEFAULT_LIMIT_GB))
        return cls(Path(os.environ.get("CONVERT_FLEET_NODE_CACHE", default)), int(limit_gb * 2**30))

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
        """A folder with the artifact's files, each checked against its SHA-256 when it came to this node."""
        entry = self._entry(artifact)
        with _locked(entry, fcntl.LOCK_SH) as present:
            if present and _is_sealed(entry, artifact):
                os.utime(entry)
                yield entry
                return
        self.discard(artifact)
        with self.temporary_folder() as parent:
            folder = parent / "files"
            folder.mkdir()
            for path, blob in artifact.files.items():
                cache.download(blob, folder / path)
            with _locked(folder, fcntl.LOCK_SH):  # the lock moves with the folder
                yield self.adopt(artifact, folder)

    def adopt(self, artifact: Artifact, folder: Path) -> Path:
        """Move a folder that holds the artifact into the cache if it can, and return where it now is."""
        try:
            for path in artifact.files:
                os.utime(folder / path, ns=(_SEALED_NS, _SEALED_NS))
            return folder.rename(self._entry(artifact)) if artifact.files else folder
        except OSError:  # another worker was first, or some of the files never were on this node
            return folder

    def discard(self, artifact: Artifact) -> None:
        self._evict(self._entry(artifact))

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
                return
            if self._evict(self._entries / name):
                total -= sizes.pop(name)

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


def _is_sealed(folder: Path, artifact: Artifact) -> bool:
    try:
        found = [((folder / path).stat(), blob) for path, blob in artifact.files.items()]
    except FileNotFoundError:
        return False
    return all(status.st_size == blob.size and status.st_mtime_ns == _SEALED_NS for status, blob in found)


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
