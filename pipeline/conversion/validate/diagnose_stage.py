"""Finding the stage and the layers at which a rejected variant went wrong."""

from dataclasses import dataclass
from functools import partial

from pipeline.conversion.engine.dialects import get_dialect
from pipeline.conversion.validate.check_stage import Evidence
from pipeline.core.batches import BATCH_FOLDERS, read_batches
from pipeline.core.tolerance import Limits
from pipeline.core.variants import DialectName, Precision
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

AT_EXPORT = "It first diverges at the export stage: the exporter's own graph differs from the model."


@dataclass(frozen=True)
class Diagnose(Stage[str]):
    """Returns a sentence or two for the variant's error."""

    name = "diagnose"
    libraries = ("onnxruntime", "onnxscript")

    exported: Artifact
    rewritten: Artifact
    lowered: Artifact
    evidence: Evidence
    dialect: DialectName
    precision: Precision
    tolerance: Limits
    remedy: str  # for an error that the precision causes
    skip_passes: tuple[str, ...] = ()

    def run(self, workspace: Workspace) -> str:
        from pipeline.conversion.validate.diagnosis import Diagnosis

        diagnosis = Diagnosis(
            workspace.open(self.exported),
            workspace.open(self.rewritten),
            workspace.open(self.lowered),
            partial(get_dialect(self.dialect).replay, precision=self.precision, skip=self.skip_passes),
            self.tolerance,
            workspace.scratch,
            workspace.threads,
        )
        inputs, reference = workspace.open(self.evidence.inputs), workspace.open(self.evidence.reference)
        pairs = (
            pair
            for part in BATCH_FOLDERS
            for pair in zip(read_batches(inputs / part), read_batches(reference / part), strict=True)
        )
        return diagnosis.explain(pairs, self.remedy)
