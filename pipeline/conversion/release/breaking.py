"""Holding back a model that would break the callers of its current release."""

from dataclasses import replace

from pipeline.conversion.attempt import Attempt, Made, Order
from pipeline.conversion.checkpoint.description import Description, Overrides, resolve_signature
from pipeline.conversion.context import StageFailedError, Steps
from pipeline.conversion.release.compatibility import input_breaks, output_breaks
from pipeline.conversion.release.holding import HeldBackError
from pipeline.conversion.release.interface_stage import Interface
from pipeline.conversion.release.servers import new_needs
from pipeline.conversion.release.standing import Standing
from pipeline.core.errors import ModelError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import OutputSpec, Signature
from pipeline.core.tasks import Generating, OnePass
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model


async def require_compatible(steps: Steps, order: Order, standing: Standing, attempt: Attempt) -> None:
    """In a plan, as far as the zoo and the stages that have run tell."""
    breaks, is_described = [], all(made.prepared.takes for made in attempt.graphs.values())
    for name, published in standing.manifest.graphs.items():
        if made := attempt.graphs.get(name):
            old, new = published.signature, made.prepared.declared
            is_foreseeable = isinstance(standing.manifest.task, OnePass)
            breaks += input_breaks(old, new or (_foreseen(order.model, old) if is_foreseeable else old))
            if new and new.outputs:
                outputs = old.outputs or await _outputs_of(steps.for_graph(name), order, standing, name, made)
                breaks += output_breaks(replace(old, outputs=outputs), new)
        elif is_described:
            breaks = [
                f"its graphs were {', '.join(standing.manifest.graphs)} and are {', '.join(attempt.graphs)}"
            ]
    generated = isinstance(standing.manifest.task, Generating)
    generates = bool(attempt.prepared and attempt.prepared.recorded)
    if generated != generates and (is_described or generates):
        breaks = ["it generated, and is now one pass" if generated else "it was one pass, and now generates"]
    needs = new_needs(order, standing.manifest, attempt, unasked=True)
    if breaks:
        raise HeldBackError(
            f"It would break the callers of the current release: {'; '.join(breaks + needs)}. If they are "
            "ready for that, run with --accept-breaking. If this is another model, give it another name or "
            "output."
        )
    if needs:
        raise HeldBackError(
            f"It may not load where the current release does: {'; '.join(needs)}. If your servers are ready "
            "for that, run with --accept-breaking. If not, put the workers or the target back as they were."
        )


def _foreseen(model: Model, old: Signature) -> Signature:
    """What the zoo says of the inputs, over a source that is taken to say what it did before."""
    overrides = Overrides(inputs=model.inputs, dims=model.dims, inherited_dims=model.inherited_dims)
    try:
        return resolve_signature(Description(inputs=old.inputs, dims=old.profiles[0]), overrides)
    except ModelError:
        return old


async def _outputs_of(
    steps: Steps, order: Order, standing: Standing, name: str, made: Made
) -> tuple[OutputSpec, ...]:
    """Of a release whose manifest does not list them. None where they cannot have changed, or in a plan."""
    published = standing.artifact(name, GRAPH_FILE).files[GRAPH_FILE]
    lowered = made.lowered and made.lowered.artifact.files.get(GRAPH_FILE)
    if not lowered or lowered.sha256 == published.sha256:
        return ()
    stage, (_, target, precision) = Interface(Artifact({GRAPH_FILE: published})), order.variant
    try:
        return (await steps.run(stage, target=target, precision=precision, part="current release")).info or ()
    except StageFailedError:
        if standing.is_whole:
            raise
        # Only its graph is lost, so its figures still name its outputs.
        return tuple(map(OutputSpec, standing.manifest.graphs[name].metrics.outputs))
