"""The commands that take a release out of service, and let it back in."""

from typing import Annotated

import typer

from pipeline.cli.findings import PrecisionOption, Target, say
from pipeline.cli.reports import Output
from pipeline.core.variants import Variant

ModelName = Annotated[str, typer.Argument(help="The model's name.")]


def rollback(
    output: Output,
    model: ModelName,
    target: Target,
    precision: PrecisionOption,
    release: Annotated[
        str | None, typer.Option(metavar="ID", help="A release's id, or its start. Default: the one before.")
    ] = None,
) -> None:
    """Make an earlier release current. No run publishes what it replaces until `reinstate` allows it."""
    from pipeline.operations.rollback import kept_its_checkpoint, roll_back, still_serving
    from pipeline.store import open_store

    variant, store = Variant(model, target, precision), open_store(output)
    before, after = roll_back(store, variant, release)
    if after == before:
        say("unchanged", str(variant), f"{after.release} is current already.")
        return
    hold = " No run publishes that checkpoint again until `convert-fleet reinstate` allows it."
    replaced = f"{after.release} ({after.status}) replaces {before.release[:12]}."
    say("written", str(variant), replaced + (hold if after.rolled_back else ""))
    if kept_its_checkpoint(store, model, before.release):
        say("note", str(variant), "Both are of one checkpoint. If that is at fault, roll back further.")
    for other in still_serving(store, model):
        say("note", str(other), "Its current release is of a withdrawn checkpoint. Roll it back too.")


def reinstate(
    output: Output,
    model: ModelName,
    release: Annotated[
        str | None, typer.Option(metavar="ID", help="A withdrawn release's id, or its start. Default: all.")
    ] = None,
) -> None:
    """Let runs publish what rollbacks withdrew from a model. What is current changes with the next run."""
    from pipeline.operations import rollback
    from pipeline.store import open_store

    lifted = rollback.reinstate(open_store(output), model, release)
    for variant, name in dict.fromkeys((Variant(model, e.target, e.precision), e.release) for e in lifted):
        say("written", str(variant), f"Runs may publish the checkpoint of {name[:12]} again.")
    if not lifted:
        say("unchanged", model, "Nothing is withdrawn.")


COMMANDS = [rollback, reinstate]
