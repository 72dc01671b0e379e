"""The recipe for a release's golden cases."""

import logging

from pipeline.planning.steps import Prepared, Steps
from pipeline.stages.base import Stage
from pipeline.stages.golden import MadeUpGolden, OutlineSamples, SampledGolden
from pipeline.store.artifact import Artifact, Result
from pipeline.variants import Precision, Variant
from pipeline.zoo.schema import Model

log = logging.getLogger(__name__)


async def golden(
    steps: Steps, model: Model, prepared: Prepared, lowered: Result, target: str, precision: Precision
) -> Artifact:
    samples, reference = prepared.samples.artifact, prepared.reference.artifact
    stage: Stage
    if model.golden == "validation":
        stage = SampledGolden(samples, reference, lowered.artifact)
    else:
        outlines = (await steps.run(OutlineSamples(prepared.signature, samples))).artifact
        exact = None if precision == "fp32" else prepared.rewritten.artifact
        stage = MadeUpGolden(
            prepared.signature, outlines, reference.subfolder("validation"), lowered.artifact, exact
        )
    cases = await steps.run(stage, target=target, precision=precision)
    if not cases.info.get("telling", True):
        log.warning(
            "%s gives no varying, finite answer to made-up inputs, so `verify` cannot prove it. "
            "Give each input a `range` in which it works, or set `golden: validation`.",
            Variant(model.name, target, precision),
        )
    return cases.artifact
