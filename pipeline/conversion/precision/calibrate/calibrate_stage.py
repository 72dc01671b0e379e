"""Running samples through the float graph, for the statistics that every precision and target uses."""

from dataclasses import dataclass

from pipeline.core.batches import read_batches
from pipeline.core.signature import Signature
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Calibrated:
    samples: int


@dataclass(frozen=True)
class Calibrate(Stage[Calibrated]):
    """One of `shards` passes, which share the batches between them."""

    name = "calibrate"
    libraries = ("onnxruntime",)

    graph: Artifact
    signature: Artifact
    samples: Artifact
    shard: int = 0
    shards: int = 1

    def run(self, workspace: Workspace) -> Calibrated:
        from pipeline.conversion.precision.calibrate.calibration import calibrate
        from pipeline.conversion.precision.rebatch import Rebatcher
        from pipeline.runtime.graph.storage import load_graph

        batches = read_batches(workspace.open(self.samples), slice(self.shard, None, self.shards))
        rebatcher = Rebatcher(Signature.load(workspace.open(self.signature)))
        statistics = calibrate(load_graph(workspace.open(self.graph)), batches, rebatcher, workspace.threads)
        statistics.save(workspace.out)
        return Calibrated(statistics.ranges.samples)


@dataclass(frozen=True)
class MeasureRanges(Calibrate):
    """The same pass on the validation samples, where ranges are needed and no scale is chosen."""

    name = "ranges"


@dataclass(frozen=True)
class MergeStatistics(Stage[Calibrated]):
    name = "merge"

    shards: tuple[Artifact, ...]

    def run(self, workspace: Workspace) -> Calibrated:
        from pipeline.conversion.precision.calibrate.statistics import Statistics

        statistics = Statistics()
        for shard in self.shards:
            statistics.merge(Statistics.load(workspace.open(shard)))
        statistics.save(workspace.out)
        return Calibrated(statistics.ranges.samples)
