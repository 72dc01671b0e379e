"""The stage that reads the labelled set: many samples, each with its right answer."""

from dataclasses import dataclass, field

from pipeline.conversion.data.labels.finding.finding_stage import Found
from pipeline.conversion.data.samples_stage import DataEntry, DataStage
from pipeline.core.labels import LabelKind
from pipeline.scheduler.stage import NOT_IN_KEY
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class LabelledEntry:
    data: DataEntry
    limit: int  # the samples to draw
    found: Found = field(default_factory=Found)
    file: Artifact | None = None  # the labels, where they are not in the data's own rows
    columns: tuple[str, ...] = ()  # of that file
    file_uri: str = field(default="", metadata=NOT_IN_KEY)


@dataclass(frozen=True)
class Labelled:
    samples: int
    available: int | None  # in the data, if that is known without reading it all
    kind: LabelKind | None  # None where no labels were read
    classes: list[str]  # by position, if they have names
    classes_are_sorted: bool  # the order is only that of the names, so a class that the data lacks shifts it
    calibration_labels: int
    warnings: list[str]


@dataclass(frozen=True)
class LabelledSamples(DataStage[Labelled]):
    """Writes the batch folder `scored/` with its labels, and the classes' names as `labels.json`.

    `calibration/` has only labels, for the batches of `calibrated`. It is absent if those have none.
    """

    name = "labels"

    scored: LabelledEntry
    calibration: LabelledEntry | None
    calibrated: Artifact  # the batches of the calibration samples, none of which is scored
    limit: int
    is_held_out: bool
    reads_labels: bool
    metric: str | None  # None for a user's own
    classes: tuple[str, ...]
    own_classes: Artifact

    def run(self, workspace: Workspace) -> Labelled:
        from pipeline.conversion.data.labels.labelled_set import write_labelled_set

        with (workspace.scratch / "samples").open("w+b") as spool:
            return write_labelled_set(self, workspace, spool)
