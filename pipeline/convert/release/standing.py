"""What a model has published so far."""

from dataclasses import dataclass

from pipeline.convert.release.withdrawals import Withdrawal
from pipeline.core.tasks import folder_of
from pipeline.core.variants import Variant
from pipeline.runtime.current import Current
from pipeline.runtime.manifest import Manifest
from pipeline.store.artifact import Artifact, Blob


@dataclass(frozen=True)
class Standing:
    """A variant's current release."""

    current: Current
    manifest: Manifest  # with the figures of its latest validation
    uri: str = ""
    pointer_is_whole: bool = True
    is_whole: bool = True  # whether it has all its files
    shows_samples: bool = False  # in its golden cases, and not by the user's choice

    def artifact(self, graph: str, prefix: str) -> Artifact:
        """A graph's files whose names start so, for a stage to read from the release itself."""
        folder, files = f"{self.uri}/{folder_of(graph)}", self.manifest.files_of(graph)
        wanted = {path: file for path, file in files.items() if path.startswith(prefix)}
        return Artifact({path: Blob(f.sha256, f.size, origin=folder + path) for path, f in wanted.items()})


@dataclass(frozen=True)
class Published:
    standings: dict[Variant, Standing]
    withdrawals: list[Withdrawal]  # those in force
