"""The stage that turns a user's data into batches of model inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pipeline.conversion.data.records import NO_LABELS, DataSource, FactorySource, FileSource, LabelPlace
from pipeline.core.installed import installed_version
from pipeline.core.signature import DimRange, Signature, range_of
from pipeline.core.tasks import ONLY_GRAPH, TwoTowers
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.results import Info
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.conversion.data.encoder import Encoder

# Of a model that generates: a few short calls, for the searches that keep each call's outputs.
CALIBRATION_CALLS = "calibration-calls"
_LONGEST_TEXT, _MADE_UP_TEXT = 256, 64  # in tokens
_PREPROCESSING_LIBRARIES = ("pillow", "soundfile", "soxr", "tokenizers", "transformers")


@dataclass(frozen=True)
class DataEntry:
    """A data entry of the zoo: those of its files that are read, or its factory."""

    content: Artifact | Code
    uri: str = field(default="", metadata=NOT_IN_KEY)
    strays: int | None = None  # files of another kind, if `content` is only some of the entry's files
    labels: LabelPlace = NO_LABELS

    @contextmanager
    def opened(self, workspace: Workspace) -> Iterator[DataSource]:
        if isinstance(self.content, Code):
            with self.content.load(workspace) as factory:
                yield FactorySource(factory, self.content.entry)
        else:
            yield FileSource(workspace.open(self.content), self.uri, self.strays)


@dataclass(frozen=True)
class Sampled:
    calibration_samples: int
    validation_samples: int
    validation_data: str  # "validation", "held-out calibration" or "random"
    undescribed_inputs: list[str]  # without data: those whose made-up values are plain noise
    has_one_sample: bool  # to validate on, however many copies of it there are
    overlap: int  # samples that were in both sets
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class DataStage(Stage[Info]):
    """Looks at data as one graph of a model does."""

    name = "samples"
    libraries = ("numpy",)

    signature: Artifact
    preprocess: Artifact
    columns: tuple[str, ...] = ()
    graph: str = ONLY_GRAPH
    generates: bool = False

    def library_versions(self) -> dict[str, str | None]:
        names = self.libraries + (_PREPROCESSING_LIBRARIES if self.preprocess.files else ())
        return {name: installed_version(name) for name in names}

    def encoder(self, workspace: Workspace) -> "Encoder":
        from pipeline.conversion.data.encoder import Encoder

        signature = Signature.load(workspace.open(self.signature))
        preprocess = workspace.open(self.preprocess) if self.preprocess.files else None
        if self.generates and self.graph == ONLY_GRAPH:
            return Encoder(_of_texts(signature), preprocess, self.columns, is_tower=False, takes_chats=True)
        return Encoder(signature, preprocess, self.columns, is_tower=self.graph in TwoTowers.graphs)


def _of_texts(decoder: Signature) -> Signature:
    """A decoder's samples are whole texts, from which its calls are recorded later."""
    ids = next(spec for spec in decoder.inputs if spec.name == "input_ids")
    most = min(range_of(ids.shape[1], decoder.profiles[0]).max, _LONGEST_TEXT)
    profile = {"batch": DimRange(1, 4, 4), "sequence": DimRange(1, min(most, _MADE_UP_TEXT), most)}
    return Signature((replace(ids, shape=tuple(profile)),), (profile,))


@dataclass(frozen=True)
class Samples(DataStage[Sampled]):
    """Writes the batch folders `validation/` and `calibration/`, and the profiles' corners made from each.

    Those are `shapes/` and `calibration-shapes/`. Without calibration samples, their two folders are absent.
    """

    calibration: DataEntry | None = None
    validation: DataEntry | None = None
    calibration_samples: int = 512
    validation_samples: int = 256

    def run(self, workspace: Workspace) -> Sampled:
        from pipeline.conversion.data.batches.sets import write_sets
        from pipeline.conversion.data.readers.labelling import Labelling

        encoder = self.encoder(workspace)
        to_hold_out = 0 if self.validation else self.validation_samples
        limits = (self.calibration_samples, self.validation_samples)
        with (workspace.scratch / "samples").open("w+b") as spool:
            calibration, validation = [], []
            if self.calibration:
                with self.calibration.opened(workspace) as source:
                    labels = Labelling(self.calibration.labels)
                    calibration = encoder.read(source, self.calibration_samples + to_hold_out, spool, labels)
            if self.validation:
                with self.validation.opened(workspace) as source:
                    labels = Labelling(self.validation.labels)
                    validation = encoder.read(source, self.validation_samples, spool, labels)
            return write_sets(workspace.out, encoder, calibration, validation, limits)
