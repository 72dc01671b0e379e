"""The recipe for the statistics of a model's activations, which all precisions but fp32 use."""

import asyncio
import math

from pipeline.convert.context import Steps
from pipeline.convert.precision.calibrate.calibrate_stage import Calibrate, MeasureRanges, MergeStatistics
from pipeline.store.artifact import Artifact, Result
from pipeline.zoo.schema import Model

_SAMPLES_IN_A_SHARD = 512
_MOST_SHARDS = 32


def has_calibration_data(model: Model, samples: Result) -> bool:
    """A lone sample is taken for validation, which leaves none."""
    return model.data.calibration is not None and samples.info.get("calibration_samples") != 0


async def calibrate(
    steps: Steps, model: Model, graph: Artifact, signature: Artifact, samples: Result
) -> Result:
    if not has_calibration_data(model, samples):
        return await steps.run(MeasureRanges(graph, signature, samples.artifact.subfolder("validation")))
    batches = samples.artifact.subfolder("calibration")
    count = min(math.ceil(samples.info.get("calibration_samples", 0) / _SAMPLES_IN_A_SHARD), _MOST_SHARDS)
    if count <= 1:
        return await steps.run(Calibrate(graph, signature, batches))
    stages = [Calibrate(graph, signature, batches, shard, count) for shard in range(count)]
    shards = await asyncio.gather(*(steps.run(stage, part=f"shard {stage.shard + 1}") for stage in stages))
    return await steps.run(MergeStatistics(tuple(shard.artifact for shard in shards)))
