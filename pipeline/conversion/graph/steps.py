"""From a checkpoint to the float graph that all its variants start from."""

from dataclasses import replace
from functools import partial

from pipeline.conversion.checkpoint.source import Loading
from pipeline.conversion.checkpoint.steps import Opened
from pipeline.conversion.context import Steps
from pipeline.conversion.graph.data_file_stage import RenameDataFile
from pipeline.conversion.graph.export.export_stage import (
    CHECKPOINT_FOLDER,
    Bind,
    Export,
    Exported,
    ExportTemplate,
)
from pipeline.conversion.graph.rewrite_stage import Rewrite, Rewritten
from pipeline.conversion.precision.lowered import Lowered
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.layout import data_file_of
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.core.variants import Precision
from pipeline.scheduler.results import Eventual, Pending
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model


async def export(
    steps: Steps, model: Model, opened: Opened, signature: Artifact, architecture: Artifact
) -> Eventual[Exported]:
    """By binding the weights to the architecture's template, unless a stage finds that this would not do."""
    run = partial(_reading_from, steps, opened.source)
    by_itself = Export(**opened.fields, signature=signature, outputs=model.outputs)
    if not (model.architecture or architecture.files or opened.is_hub_folder):
        return await run(by_itself)
    loading = Loading(submodule=model.submodule, trust_remote_code=model.trust_remote_code, task=model.task)
    shared = replace(opened, source=architecture, loading=loading)
    result = await steps.run(ExportTemplate(**shared.fields, signature=signature, outputs=model.outputs))
    if not _declined(result):
        bind = Bind(**opened.fields, signature=signature, outputs=model.outputs, template=result.artifact)
        result = await run(bind)
    return await run(by_itself, "with weights") if _declined(result) else result


async def rewrite(steps: Steps, model: Model, exported: Artifact) -> Eventual[Rewritten]:
    return await steps.run(Rewrite(exported, model.skip_passes))


async def with_own_data_file(
    steps: Steps, graph: str, lowered: Eventual[Lowered], precision: Precision
) -> Eventual[Lowered]:
    """Before it is checked and built, so that what is measured is what a release holds."""
    files, usual, own = dict(lowered.artifact.files), data_file_of(ONLY_GRAPH), data_file_of(graph)
    if usual == own or usual not in files:
        return lowered
    stage = RenameDataFile(Artifact({GRAPH_FILE: files[GRAPH_FILE]}), own)
    renamed = await steps.run(stage, precision=precision, part="data file")
    if isinstance(renamed, Pending):
        return renamed
    files[own] = files.pop(usual)
    return replace(lowered, artifact=Artifact({**files, **renamed.artifact.files}))


def _declined(result: Eventual[Exported]) -> bool:
    return bool(result.info and result.info.declined)


async def _reading_from(
    steps: Steps, source: Artifact, stage: Export | Bind, part: str = ""
) -> Eventual[Exported]:
    """A cached graph may have been made from another copy of the checkpoint, which need not be there now."""
    exported, own = await steps.run(stage, part=part), source.under(CHECKPOINT_FOLDER).files
    files = {path: own.get(path, blob) for path, blob in exported.artifact.files.items()}
    return replace(exported, artifact=replace(exported.artifact, files=files))
