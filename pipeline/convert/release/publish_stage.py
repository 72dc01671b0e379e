"""Copy a release's files from the cache into its folder."""

from dataclasses import dataclass

from pipeline.core.filenames import MANIFEST_FILE
from pipeline.scheduler.cache import CHEAPER_TO_SEND, blob_path
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Publish(Stage[None]):
    """The manifest goes last, so that a folder that has one is whole."""

    name = "publish"
    cacheable = False

    folder: str
    parts: tuple[tuple[str, Artifact], ...]  # each under a prefix; apart, since the node has them so
    manifest: str

    def run(self, workspace: Workspace) -> None:
        store = workspace.cache.store
        for prefix, artifact in self.parts:
            folder, to_send = f"{self.folder}/{prefix}", {}
            for path, blob in artifact.files.items():
                is_worth_asking = blob.size > CHEAPER_TO_SEND and not blob.origin
                if not (is_worth_asking and store.copy(blob_path(blob.sha256), folder + path, blob.sha256)):
                    to_send[path] = blob
            local = workspace.open(Artifact(to_send))
            for path, blob in to_send.items():
                workspace.require_intact(local / path, blob)
                store.upload(local / path, folder + path, blob.sha256)
        store.write(f"{self.folder}/{MANIFEST_FILE}", self.manifest.encode())
