"""The stage that turns a user's data into batches of model inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pipeline.convert.data.records import DataSource, FactorySource, FileSource
from pipeline.core.installed import installed_version
from pipeline.core.signature import Signature
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

_PREPROCESSING_LIBRARIES = ("pillow", "soundfile", "soxr", "tokenizers", "transformers")


@dataclass(frozen=True)
class DataEntry:
    """A data entry of the zoo: the files it names, or its factory."""

    content: Artifact | Code
    uri: str = field(default="", metadata=NOT_IN_KEY)

    @contextmanager
    def opened(self, workspace: Workspace) -> Iterator[DataSource]:
        if isinstance(self.content, Code):
            with self.content.load(workspace) as factory:
                yield FactorySource(factory, self.content.entry)
        else:
            yield FileSource(workspace.open(self.content), self.uri)


@dataclass(frozen=True)
class Sampled:
    calibration_samples: int
    validation_samples: int
    validation_data: str  # "validation", "held-out calibration" or "random"
    undescribed_inputs: list[str]  # without data: those whose made-up values are plain noise
    has_one_sample: bool  # to validate on, however many copies of it there are
    overlap: int  # samples that were in both sets
    warnings: list[str]


@dataclass(frozen=True)
class Samples(Stage[Sampled]):
    """Writes the batch folders `validation/` and `calibration/`, and the profiles' corners made from each.

    Those are `shapes/` and `calibration-shapes/`. Without calibration samples, their two folders are absent.
    """

    name = "samples"
    libraries = ("numpy",)

    signature: Artifact
    preprocess: Artifact
    calibration: DataEntry | None = None
    validation: DataEntry | None = None
    calibration_samples: int = 512
    validation_samples: int = 256
    columns: tuple[str, ...] = ()
    graph: str = ONLY_GRAPH

    def library_versions(self) -> dict[str, str | None]:
        names = self.libraries + (_PREPROCESSING_LIBRARIES if self.preprocess.files else ())
        return {name: installed_version(name) for name in names}

    def run(self, workspace: Workspace) -> Sampled:
        from pipeline.convert.data.batches.sets import write_sets
        from pipeline.convert.data.encoder import Encoder

        signature = Signature.load(workspace.open(self.signature))
        preprocess = workspace.open(self.preprocess) if self.preprocess.files else None
        encoder = Encoder(signature, preprocess, self.columns, is_tower=self.graph != ONLY_GRAPH)
        to_hold_out = 0 if self.validation else self.validation_samples
        limits = (self.calibration_samples, self.validation_samples)
        with (workspace.scratch / "samples").open("w+b") as spool:
            calibration, validation = [], []
            if self.calibration:
                with self.calibration.opened(workspace) as source:
                    calibration = encoder.read(source, self.calibration_samples + to_hold_out, spool)
            if self.validation:
                with self.validation.opened(workspace) as source:
                    validation = encoder.read(source, self.validation_samples, spool)
            return write_sets(workspace.out, encoder, calibration, validation, limits)
