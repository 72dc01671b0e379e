"""Why a model that may well pass is not published: a rollback withdrew it."""

import shlex
from collections.abc import Sequence

from pipeline.conversion.attempt import Order, PreparedModel
from pipeline.conversion.context import RejectedError, Steps
from pipeline.conversion.release.inputs import describe_inputs
from pipeline.conversion.release.publish_stage import Publish
from pipeline.conversion.release.withdrawals import Withdrawal, checkpoint_of, graph_of
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.core.variants import Variant
from pipeline.store.artifact import digest_of


class HeldBackError(RejectedError):
    def __init__(self, reason: str, *, may_be_other_code: bool = True) -> None:
        super().__init__(Publish.name, reason)
        # If so, its outputs are no reference for a deployed release, even of the same checkpoint.
        self.may_be_other_code = may_be_other_code


class WithdrawnError(HeldBackError):
    pass


def float_graph(prepared: PreparedModel) -> str:
    """By which a checkpoint that was saved again is known, in any precision and with any data."""
    digests = {name: graph_of(graph.rewritten.artifact.files) for name, graph in prepared.graphs.items()}
    return digests.get(ONLY_GRAPH) or digest_of(digests)


def require_not_withdrawn(
    steps: Steps, order: Order, prepared: PreparedModel, withdrawals: Sequence[Withdrawal]
) -> None:
    if not withdrawals:
        return
    variant = order.variant
    checkpoint = checkpoint_of({path: blob.sha256 for path, blob in prepared.source.artifact.files.items()})
    for entry in sorted(withdrawals, key=lambda entry: not entry.is_of(variant)):
        if entry.checkpoint:
            is_it = entry.has_checkpoint(checkpoint, float_graph(prepared))
        else:  # where nothing says what was withdrawn, any source may be it
            is_it = entry.source in ("", describe_inputs(steps.reads, order)["source"])
        if is_it and (entry.every_variant or entry.is_of(variant)):
            raise WithdrawnError(_why_withdrawn(variant, entry), may_be_other_code=not entry.every_variant)


def _why_withdrawn(variant: Variant, entry: Withdrawal) -> str:
    release = entry.release[:12]
    allow = f"`convert-fleet reinstate OUTPUT {shlex.quote(variant.model)} --release {release}`"
    if not entry.is_of(variant):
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
