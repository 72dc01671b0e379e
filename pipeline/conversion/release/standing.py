"""What a model has published so far."""

from dataclasses import dataclass

from pipeline.conversion.release.withdrawals import Withdrawal
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.layout import data_file_of, release_path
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
        starts = (prefix, data_file_of(graph)) if prefix == GRAPH_FILE else prefix
        return Artifact(
            {
                path: Blob(file.sha256, file.size, origin=f"{self.uri}/{release_path(graph, path)}")
                for path, file in self.manifest.files_of(graph).items()
                if path.startswith(starts)
            }
        )


@dataclass(frozen=True)
class Published:
    standings: dict[Variant, Standing]
    withdrawals: list[Withdrawal]  # those in force
