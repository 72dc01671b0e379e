"""The stage that turns a user's data into batches of model inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipeline.core.installed import installed_version
from pipeline.core.signature import Signature
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.convert.data.batches.spool import Parked
    from pipeline.convert.data.records import DataSource

_PREPROCESSING_LIBRARIES = ("pillow", "soundfile", "soxr", "tokenizers", "transformers")


@dataclass(frozen=True)
class DataEntry:
    """A data entry of the zoo: the files it names, or its factory."""

    content: Artifact | Code
    uri: str = field(default="", metadata=NOT_IN_KEY)


@dataclass(frozen=True)
class Sampled:
    calibration_samples: int
    validation_samples: int
    validation_data: str  # "validation", "held-out calibration" or "random"
    undescribed_inputs: list[str]  # without data: those whose made-up values are plain noise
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
        from pipeline.convert.data.batches.spool import Spool
        from pipeline.convert.data.encoder import Encoder

        signature = Signature.load(workspace.open(self.signature))
        preprocess = workspace.open(self.preprocess) if self.preprocess.files else None
        encoder = Encoder(signature, preprocess, self.columns, is_tower=self.graph != ONLY_GRAPH)
        to_hold_out = 0 if self.validation else self.validation_samples
        with (workspace.scratch / "samples").open("w+b") as stream:

            def read(entry: DataEntry | None, limit: int) -> list["Parked"]:
                if entry is None:
                    return []
                with _opened(entry, workspace) as source:
                    return encoder.read(source, limit, Spool(stream))

            calibration = read(self.calibration, self.calibration_samples + to_hold_out)
            validation = read(self.validation, self.validation_samples)
            limits = (self.calibration_samples, self.validation_samples)
            return write_sets(workspace.out, encoder, calibration, validation, limits)


@contextmanager
def _opened(entry: DataEntry, workspace: Workspace) -> Iterator["DataSource"]:
    from pipeline.convert.data.records import FactorySource, FileSource

    if isinstance(entry.content, Code):
        with entry.content.load(workspace) as factory:
            yield FactorySource(factory, entry.content.entry)
    else:
        yield FileSource(workspace.open(entry.content), entry.uri)
