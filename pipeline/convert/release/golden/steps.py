"""The recipe for a release's golden cases."""

from dataclasses import replace

from pipeline.convert.context import Prepared, Steps
from pipeline.convert.release.golden.golden_stage import MadeUpGolden, OutlineSamples, SampledGolden
from pipeline.core.variants import Precision
from pipeline.store.artifact import Result
from pipeline.zoo.schema import Model

UNPROVABLE = (
    "The model gives no varying, finite answer to made-up inputs, so `verify` cannot prove it. "
    "Give each input a `range` in which it works, or set `golden: validation`."
)


async def golden(
    steps: Steps, model: Model, prepared: Prepared, lowered: Result, target: str, precision: Precision
) -> Result:
    """Info has `telling`: whether the cases can prove the release."""
    samples, reference = prepared.samples.artifact, prepared.reference.artifact
    if model.golden == "validation":
        sampled = SampledGolden(samples, reference, lowered.artifact)
        return await steps.run(sampled, target=target, precision=precision)
    outlines = (await steps.run(OutlineSamples(prepared.signature, samples))).artifact
    stage = MadeUpGolden(
        prepared.signature, outlines, reference.subfolder("validation"), prepared.rewritten.artifact
    )
    shared = await steps.run(stage)
    if precision == "fp32":
        return shared
    stage = replace(stage, variant=lowered.artifact, chosen=shared.artifact)
    return await steps.run(stage, target=target, precision=precision)
