"""Why a model that may well pass is not published: it was withdrawn, or it would break its callers."""

import shlex
from collections.abc import Sequence

from pipeline.convert.checkpoint.description import Description, Overrides, resolve_signature
from pipeline.convert.context import Prepared
from pipeline.convert.recipe import Candidate, RejectedError, VariantRecipe
from pipeline.convert.release.compatibility import input_breaks, output_breaks
from pipeline.convert.release.interface_stage import Interface
from pipeline.convert.release.publish_stage import Publish
from pipeline.convert.release.withdrawals import Withdrawal, checkpoint_of, graph_of
from pipeline.core.errors import ModelError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import Signature
from pipeline.fleet.model_steps import StageFailedError
from pipeline.fleet.published import Standing
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model


class HeldBackError(RejectedError):
    def __init__(self, reason: str, *, may_be_other_code: bool = True) -> None:
        super().__init__(Publish.name, reason)
        # If so, its outputs are no reference for a deployed release, even of the same checkpoint.
        self.may_be_other_code = may_be_other_code


class WithdrawnError(HeldBackError):
    pass


def float_graph(prepared: Prepared) -> str:
    """By which a checkpoint that was saved again is known, in any precision and with any data."""
    return graph_of(prepared.rewritten.artifact.to_json())


def require_not_withdrawn(
    recipe: VariantRecipe, withdrawals: Sequence[Withdrawal], prepared: Prepared
) -> None:
    if not withdrawals:
        return
    variant = recipe.variant
    checkpoint = checkpoint_of({path: blob.sha256 for path, blob in prepared.source.artifact.files.items()})
    for entry in sorted(withdrawals, key=lambda entry: not entry.is_of(variant)):
        if entry.checkpoint:
            is_it = entry.has_checkpoint(checkpoint, float_graph(prepared))
        else:  # where nothing says what was withdrawn, any source may be it
            is_it = entry.source in ("", recipe.row.inputs["source"])
        if is_it and (entry.every_variant or entry.is_of(variant)):
            raise WithdrawnError(_why_withdrawn(recipe, entry), may_be_other_code=not entry.every_variant)


def _why_withdrawn(recipe: VariantRecipe, entry: Withdrawal) -> str:
    release = entry.release[:12]
    allow = f"`convert-fleet reinstate OUTPUT {shlex.quote(recipe.variant.model)} --release {release}`"
    if not entry.is_of(recipe.variant):
        return (
            f"This checkpoint was withdrawn by a rollback of {entry.target}/{entry.precision}, so no new "
            f"release is made of it. Roll back the variants that still serve it, or allow it with {allow}."
        )
    if not (entry.checkpoint or entry.source):
        return (
            f"Rolled back from {release}, which is gone, as are the reports that would say what it was made "
            f"from. Nothing is published until {allow} allows it."
        )
    return (
        f"Rolled back from {release}: no new release is made of this checkpoint. "
        f"Give another checkpoint or, once the fault is mended, allow this one with {allow}."
    )


async def require_compatible(recipe: VariantRecipe, standing: Standing, candidate: Candidate) -> None:
    """In a plan, as far as the zoo and the stages that have run tell."""
    described, breaks = candidate.prepared.described, []
    if described.pending or described.info["signature"] != standing.signature:
        old = Signature.from_json(standing.signature)
        new = (
            _foreseen(recipe.steps.model, old)
            if described.pending
            else Signature.from_json(described.info["signature"])
        )
        breaks += input_breaks(old, new)
    breaks += await _output_breaks(recipe, standing, candidate.lowered.artifact)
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


async def _output_breaks(recipe: VariantRecipe, standing: Standing, lowered: Artifact) -> list[str]:
    if lowered.pending or lowered.files[GRAPH_FILE].sha256 == standing.files[GRAPH_FILE]["sha256"]:
        return []

    async def outputs_of(graph: Artifact, part: str = "") -> dict | None:
        stage, variant = Interface(Artifact({GRAPH_FILE: graph.files[GRAPH_FILE]})), recipe.variant
        result = await recipe.steps.run(stage, target=variant.target, precision=variant.precision, part=part)
        return result.info.get("outputs")

    try:
        old = await outputs_of(standing.artifact(GRAPH_FILE), "current release")
    except StageFailedError:
        if standing.is_whole:
            raise
        old = {name: {} for name in standing.metrics["outputs"]}  # its graph is lost, but not their names
    new = await outputs_of(lowered)
    return (
        []
        if old is None or new is None
        else list(output_breaks(old, new, Signature.from_json(standing.signature)))
    )
