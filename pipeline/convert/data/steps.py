"""Reading a model's data into the samples of one graph."""

import asyncio

from pipeline.convert.context import Steps
from pipeline.convert.data.samples_stage import DataEntry, Sampled, Samples
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Factory, Model


async def sample(steps: Steps, model: Model, described: Artifact, graph: str) -> Eventual[Sampled]:
    """Reads nothing of the weights, so the fine-tunes of one architecture share their samples."""
    calibration, validation = await asyncio.gather(
        _entry(steps, model.data.calibration, "calibration data"),
        _entry(steps, model.data.validation, "validation data"),
    )
    stage = Samples(
        signature=described.subfolder("signature"),
        preprocess=described.subfolder("assets/preprocess"),
        calibration=calibration,
        validation=validation,
        calibration_samples=model.calibration.samples if calibration else 0,
        validation_samples=model.validation.samples,
        columns=model.data.columns,
        graph=graph,
    )
    return await steps.run(stage)


async def _entry(steps: Steps, written: str | Factory | None, part: str) -> DataEntry | None:
    if written is None:
        return None
    if isinstance(written, Factory):
        return DataEntry(await steps.code(written.factory, written.args))
    return DataEntry((await steps.fetch(written, part)).artifact, written)
