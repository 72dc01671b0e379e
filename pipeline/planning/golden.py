"""The recipe for a release's golden cases."""

from pipeline.planning.prepare import reference_on
from pipeline.planning.steps import Prepared, Steps
from pipeline.stages.golden import Golden, MakeUpInputs
from pipeline.store.artifact import Artifact, Result
from pipeline.variants import Precision
from pipeline.zoo.schema import Model


async def golden(
    steps: Steps, model: Model, prepared: Prepared, lowered: Result, target: str, precision: Precision
) -> Artifact:
    if model.golden == "validation":  # the same cases for every variant, and validation has measured them
        stage = Golden(
            prepared.samples.artifact.subfolder("shapes"), prepared.reference.artifact.subfolder("shapes")
        )
        return (await steps.run(stage)).artifact
    inputs = (await steps.run(MakeUpInputs(prepared.signature))).artifact
    outputs = (await reference_on(steps, model, prepared, inputs, "golden")).artifact
    stage = Golden(inputs.subfolder("shapes"), outputs.subfolder("shapes"), lowered.artifact)
    return (await steps.run(stage, target=target, precision=precision)).artifact
