"""Copy a release's files from the cache into its folder."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import StaleInputError
from pipeline.stages.base import Stage
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact, file_sha256

MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Publish(Stage):
    """The manifest goes last, so that a folder that has one is whole."""

    name = "publish"
    cacheable = False

    folder: str
    parts: tuple[tuple[str, Artifact], ...]  # each under a prefix; apart, since the node has them so
    manifest: str

    def run(self, workspace: Workspace) -> dict[str, Any]:
        store = workspace.cache.store
        for prefix, artifact in self.parts:
            local = workspace.open(artifact)
            for path, blob in artifact.files.items():
                if file_sha256(local / path) != blob.sha256:
                    (local / path).unlink()  # the node's cache fetches an entry again if it is not whole
                    raise StaleInputError(f"The worker's copy of {path} is corrupt", digest=blob.sha256)
                store.upload(local / path, f"{self.folder}/{prefix}{path}")
        store.write(f"{self.folder}/{MANIFEST_FILE}", self.manifest.encode())
        return {}
