"""Making a release's golden cases."""

from dataclasses import replace

from pipeline.conversion.attempt import Order, Prepared
from pipeline.conversion.context import Steps
from pipeline.conversion.release.golden.calls_stage import GoldenCalls
from pipeline.conversion.release.golden.golden_stage import Cases, MadeUpGolden, OutlineSamples, SampledGolden
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact

UNPROVABLE = (
    "The model gives no varying, finite answer to made-up inputs, so `verify` cannot prove it. "
    "Give each input a `range` in which it works, or set `golden: validation`."
)


async def golden(steps: Steps, order: Order, prepared: Prepared, lowered: Artifact) -> Eventual[Cases]:
    _, target, precision = order.variant
    samples, reference = prepared.samples.artifact, prepared.reference.artifact
    if order.model.golden == "validation":
        sampled = SampledGolden(samples, reference, lowered)
        return await steps.run(sampled, target=target, precision=precision)
    if prepared.generates:
        return await steps.run(GoldenCalls(prepared.signature, lowered), target=target, precision=precision)
    outlines = (await steps.run(OutlineSamples(prepared.signature, samples))).artifact
    stage = MadeUpGolden(
        prepared.signature, outlines, reference.subfolder("validation"), prepared.rewritten.artifact
    )
    shared = await steps.run(stage)
    if order.numerics.is_exact:
        return shared
    stage = replace(stage, variant=lowered, chosen=shared.artifact)
    return await steps.run(stage, target=target, precision=precision)
