"""A running stage's view of the world."""

from contextlib import ExitStack
from pathlib import Path

from pipeline.core.errors import StaleInputError
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.node_cache import NodeCache
from pipeline.scheduler.usercode import traces
from pipeline.scheduler.usercode.beside import Ask, Mirror
from pipeline.scheduler.usercode.hooks import deaf
from pipeline.scheduler.usercode.watch import Watch
from pipeline.store.artifact import Artifact, Blob, file_sha256


class Workspace:
    """Inputs as read-only local folders, an empty `out` for results, and a `scratch` that is thrown away."""

    def __init__(self, cache: Cache, node_cache: NodeCache, threads: int = 1, ask: Ask | None = None) -> None:
        """`ask` gets a file from the driver. It is None where this is the driver's machine."""
        self.cache = cache
        self.threads = threads
        self._node_cache = node_cache
        self._held = ExitStack()
        self._shown_as: dict[str, str] = {}
        self._known: dict[str, Blob] = {}
        self._root = self._held.enter_context(node_cache.temporary_folder())
        self.out = self._root / "out"
        self.scratch = self._root / "scratch"
        self.out.mkdir()
        self.scratch.mkdir()
        mirror = Mirror(self._root, ask)
        self.watch = Watch(mirror, ours=node_cache.folders)
        self._shown_as |= {str(mirror.top.resolve()): "", str(mirror.top): ""}

    def open(self, artifact: Artifact, shown_as: str = "") -> Path:
        """A folder with the artifact's files. In errors, its path is replaced by `shown_as`."""
        with deaf():
            folder = self._held.enter_context(self._node_cache.checkout(artifact, self.cache))
        if any(".so" in Path(name).suffixes for name in artifact.files):
            traces.code_has_run = True  # such as a TensorRT plugin, which cannot be unloaded
        if shown_as:
            self._shown_as[str(folder)] = shown_as.rstrip("/")
        return folder

    def include(self, path: str, blob: Blob) -> None:
        """Put a file that already has a digest and a home in the result, without storing it again."""
        self._known[path] = blob

    def require_intact(self, file: Path, blob: Blob) -> None:
        """The node may have had an opened file for weeks."""
        if file_sha256(file) != blob.sha256:
            file.unlink()  # so that it is fetched again
            self._node_cache.forget(blob)
            raise StaleInputError(f"The worker's copy of {file.name} is corrupt", digest=blob.sha256)

    def in_users_terms(self, message: str) -> str:
        for folder, shown_as in self._shown_as.items():
            message = message.replace(folder, shown_as)
        return message

    def commit(self) -> Artifact:
        """Store what the stage wrote to `out`."""
        artifact = self.cache.add_folder(self.out, self._known)
        for path, blob in self._known.items():
            self._node_cache.link(blob, self.out / path)
        self._node_cache.adopt(artifact, self.out)
        return artifact

    def close(self) -> None:
        self._held.close()
        self._node_cache.trim()
