"""Holding back a model that would break the callers of its current release."""

from typing import Any

from pipeline.convert.checkpoint.description import Description, Overrides, resolve_signature
from pipeline.convert.context import StageFailedError, Steps
from pipeline.convert.release.compatibility import input_breaks, output_breaks
from pipeline.convert.release.holding import HeldBackError
from pipeline.convert.release.interface_stage import Interface
from pipeline.convert.release.standing import Standing
from pipeline.convert.results import Attempt, Order
from pipeline.core.errors import ModelError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import Signature
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model


async def require_compatible(steps: Steps, order: Order, standing: Standing, attempt: Attempt) -> None:
    """In a plan, as far as the zoo and the stages that have run tell."""
    breaks, is_described = [], all(made.prepared.takes for made in attempt.graphs.values())
    for name, published in standing.manifest.graphs.items():
        if made := attempt.graphs.get(name):
            old = published.signature
            breaks += input_breaks(old, made.prepared.takes or _foreseen(order.model, old))
            if made.lowered:
                breaks += await _output_breaks(
                    steps.for_graph(name), order, standing, name, made.lowered.artifact
                )
        elif is_described:
            breaks = [
                f"its graphs were {', '.join(standing.manifest.graphs)} and are {', '.join(attempt.graphs)}"
            ]
    if breaks:
        raise HeldBackError(
            f"It would break the callers of the current release: {'; '.join(breaks)}. If they are ready for "
            "that, run with --accept-breaking. If this is another model, give it another name or output."
        )


def _foreseen(model: Model, old: Signature) -> Signature:
    """What the zoo says of the inputs, over a source that is taken to say what it did before."""
    overrides = Overrides(inputs=model.inputs, dims=model.dims, inherited_dims=model.inherited_dims)
    try:
        return resolve_signature(Description(inputs=old.inputs, dims=old.profiles[0]), overrides)
    except ModelError:
        return old


async def _output_breaks(
    steps: Steps, order: Order, standing: Standing, name: str, lowered: Artifact
) -> list[str]:
    published, record = standing.artifact(name, GRAPH_FILE), standing.manifest.graphs[name]
    if lowered.pending or lowered.files[GRAPH_FILE].sha256 == published.files[GRAPH_FILE].sha256:
        return []

    async def outputs_of(graph: Artifact, part: str = "") -> dict[str, Any] | None:
        stage, variant = Interface(Artifact({GRAPH_FILE: graph.files[GRAPH_FILE]})), order.variant
        return (await steps.run(stage, target=variant.target, precision=variant.precision, part=part)).info

    try:
        old = await outputs_of(published, "current release")
    except StageFailedError:
        if standing.is_whole:
            raise
        old = {output: {} for output in record.metrics.outputs}  # its graph is lost, but not their names
    new = await outputs_of(lowered)
    return [] if old is None or new is None else list(output_breaks(old, new, record.signature))
