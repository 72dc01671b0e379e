"""Gathering the statistics of a model's activations, which all precisions but fp32 use."""

import asyncio
import math

from pipeline.conversion.context import Steps
from pipeline.conversion.data.samples_stage import CALIBRATION_CALLS, Sampled
from pipeline.conversion.precision.calibrate.calibrate_stage import (
    Calibrate,
    Calibrated,
    MeasureRanges,
    MergeStatistics,
)
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model

_SAMPLES_IN_A_SHARD = 512
_MOST_SHARDS = 32


def has_calibration_data(model: Model, samples: Eventual[Sampled]) -> bool:
    """A lone sample is taken for validation, which leaves none."""
    return model.data.calibration is not None and not (samples.info and samples.info.calibration_samples == 0)


async def calibrate(
    steps: Steps, model: Model, graph: Artifact, signature: Artifact, samples: Eventual[Sampled]
) -> Eventual[Calibrated]:
    if not has_calibration_data(model, samples):
        return await steps.run(MeasureRanges(graph, signature, samples.artifact.subfolder("validation")))
    if (few := samples.artifact.subfolder(CALIBRATION_CALLS)).files:
        return await steps.run(Calibrate(graph, signature, few))
    batches = samples.artifact.subfolder("calibration")
    total = samples.info.calibration_samples if samples.info else 0
    count = min(math.ceil(total / _SAMPLES_IN_A_SHARD), _MOST_SHARDS)
    if count <= 1:
        return await steps.run(Calibrate(graph, signature, batches))
    stages = [Calibrate(graph, signature, batches, shard, count) for shard in range(count)]
    shards = await asyncio.gather(*(steps.run(stage, part=f"shard {stage.shard + 1}") for stage in stages))
    return await steps.run(MergeStatistics(tuple(shard.artifact for shard in shards)))
