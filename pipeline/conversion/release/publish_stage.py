"""Copy a release's files from the cache into its folder."""

from dataclasses import dataclass

from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.layout import release_path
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
    parts: tuple[tuple[str, str, Artifact], ...]  # with a graph and a prefix; apart, as the node has them
    manifest: str

    def run(self, workspace: Workspace) -> None:
        store = workspace.cache.store
        for graph, prefix, artifact in self.parts:
            places = {path: f"{self.folder}/{release_path(graph, prefix + path)}" for path in artifact.files}
            to_send = {}
            for path, blob in artifact.files.items():
                is_worth_asking = blob.size > CHEAPER_TO_SEND and not blob.origin
                if not (is_worth_asking and store.copy(blob_path(blob.sha256), places[path], blob.sha256)):
                    to_send[path] = blob
            local = workspace.open(Artifact(to_send))
            for path, blob in to_send.items():
                workspace.require_intact(local / path, blob)
                store.upload(local / path, places[path], blob.sha256)
        store.write(f"{self.folder}/{MANIFEST_FILE}", self.manifest.encode())
