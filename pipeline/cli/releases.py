"""The commands that work on published releases."""

from collections import Counter
from typing import Annotated, Literal

import typer

from pipeline.cli.parameters import BucketsFrom, Output, argument, buckets_of, no_file, option
from pipeline.cli.saying import finish, say
from pipeline.core.errors import UsageError
from pipeline.core.variants import Precision, Variant
from pipeline.store import open_store

ModelName = Annotated[str, argument("MODEL", "The model's name in the zoo.")]
TargetName = Annotated[str, option("NAME", "The target's name in the zoo.")]


def verify(
    path: Annotated[
        str, argument("PATH", "An output, a folder under its models/, or one release.", callback=no_file)
    ],
    strict: Annotated[
        bool, typer.Option(help="With --no-strict, a release that this machine cannot prove is no failure.")
    ] = True,
    zoo: BucketsFrom = None,
) -> None:
    """Prove that releases work on this machine.

    It checks each file against its digest, runs the model on the golden inputs that the release holds, and
    compares the outputs. PATH may be in a bucket. Example: `convert-fleet verify out/models/ranker`

    Exits with 0 if every release passed, with 1 if one failed or could not be proven here, and with 2 if PATH
    holds no release.
    """
    from pipeline.runtime import verify as verifying

    counts: Counter[str] = Counter()
    for finding in verifying.verify(open_store(path, buckets_of(zoo))):
        counts[finding.kind] += finding.kind != "note"
        say(finding.kind, finding.subject, finding.text)
    unproven = counts["graph only"] + counts["inconclusive"]
    if strict and unproven:
        say("note", path, "Not every artifact was proven on this machine. --no-strict accepts that.")
    finish(counts, failed=bool(counts["failed"] or (strict and unproven)))


def triton(
    output: Output,
    target: TargetName,
    precision: Annotated[
        Literal[Precision, "recommended"],
        typer.Option(help="The precision that it was built in, or each model's recommended one."),
    ],
    to: Annotated[str, option("URI", "The model repository to write: a folder or an s3:// prefix.")],
    take_over: Annotated[
        list[str] | None, option("MODEL", "Write this model even if the repository has it from elsewhere.")
    ] = None,
    zoo: BucketsFrom = None,
) -> None:
    """Write releases to a Triton model repository.

    It takes each model's current release for one target and precision. Use it after each change to those.
    It says which TensorRT and server flags the plans need, and warns if no one server can load them all.
    Example: `convert-fleet triton out --target l4 --precision fp16 --to /srv/models`

    Exits with 0, with 1 if a model could not be written (the others are), or with 2 if nothing was started.
    """
    from pipeline.operations.triton.repository import advise, write_repository

    counts: Counter[str] = Counter()
    buckets = buckets_of(zoo)
    store, repository = open_store(output, buckets), open_store(to, buckets)
    for export in write_repository(store, target, precision, repository, take_over or ()):
        counts[export.outcome] += 1
        say(export.outcome, export.model, export.text)
        for warning in export.warnings:
            say("warning", export.model, warning)
    for advice in advise(repository):
        say(advice.kind, repository.uri(), advice.text)
    finish(counts, failed=bool(counts["failed"]))


def rollback(
    output: Output,
    model: ModelName,
    target: Annotated[str | None, option("NAME", "Move only the variants of this target.")] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="With --target: move only this variant, by one release.")
    ] = None,
    release: Annotated[
        str | None,
        option("ID", "The id, or its start, of the release to go to. Other variants go to its checkpoint."),
    ] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Go ahead even if some variants have no release to go to.")
    ] = False,
    zoo: BucketsFrom = None,
) -> None:
    """Take a model back to an earlier checkpoint.

    All its variants move, or none does. What they leave is withdrawn: no run publishes that checkpoint again
    until `reinstate` allows it. Example: `convert-fleet rollback out ranker`

    Exits with 0, or with 2 if there is no undamaged release to go back to.
    """
    from pipeline.operations.rollback.model import roll_back_model
    from pipeline.operations.rollback.recommending import leave_what_is_withdrawn
    from pipeline.operations.rollback.variant import kept_its_checkpoint, roll_back, still_serving

    store = open_store(output, buckets_of(zoo))
    if precision and not target:
        raise UsageError("--precision names a variant only together with --target", "Give both, or neither.")
    notes: list[str] = []
    if precision and target:
        variant = Variant(model, target, precision)
        moves = {variant: roll_back(store, variant, release)}
    else:
        moves, notes = roll_back_model(store, model, target, release, partial=partial)
    recommended = leave_what_is_withdrawn(store, model)
    for variant, (before, after) in moves.items():
        if after == before:
            say("unchanged", variant, f"Release {after.release[:12]} is current already.")
            continue
        say(
            "rolled back",
            variant,
            f"Release {after.release[:12]} ({after.status}) replaces {before.release[:12]}.",
        )
        if kept_its_checkpoint(store, model, before.release):
            say(
                "note",
                variant,
                "Both are of one checkpoint. If the checkpoint is at fault, roll back further.",
            )
    if any(after.rolled_back and after != before for before, after in moves.values()):
        notes.append("No run publishes what was withdrawn until `convert-fleet reinstate` allows it.")
    for note in notes:
        say("note", model, note)
    for variant in recommended:
        say("note", variant, "It is now the recommended variant of its target.")
    for other in still_serving(store, model):
        say("note", other, "Its current release is of a withdrawn checkpoint. Roll it back too.")


def reinstate(
    output: Output,
    model: ModelName,
    release: Annotated[
        str | None, option("ID", "The id, or its start, of one withdrawn release. By default, all of them.")
    ] = None,
    zoo: BucketsFrom = None,
) -> None:
    """Let runs publish what a rollback withdrew.

    The current release does not change until the next run. Example: `convert-fleet reinstate out ranker`

    Exits with 0, or with 2 if the output has no such model or release.
    """
    from pipeline.operations.rollback import variant as rolling_back

    lifted = rolling_back.reinstate(open_store(output, buckets_of(zoo)), model, release)
    for variant, name in dict.fromkeys((Variant(model, e.target, e.precision), e.release) for e in lifted):
        say("reinstated", variant, f"Runs may publish the checkpoint of {name[:12]} again.")
    if not lifted:
        say("unchanged", model, "Nothing is withdrawn.")


def retire(
    output: Output,
    model: ModelName,
    reason: Annotated[str, option("TEXT", "Why, for whoever finds the model retired.")] = "",
    undo: Annotated[bool, typer.Option("--undo", help="Put it back in service, as it was.")] = False,
    zoo: BucketsFrom = None,
) -> None:
    """Take a model out of service.

    It no longer loads, runs leave it out, and `triton` removes it from a repository. Its releases are kept.
    Example: `convert-fleet retire out ranker --reason "replaced by ranker-2"`

    Exits with 0, or with 2 if the output has no such model.
    """
    from pipeline.operations import retire as retiring

    if not retiring.retire(open_store(output, buckets_of(zoo)), model, reason, undo=undo):
        say("unchanged", model, "It is not retired." if undo else "It is retired already.")
        return
    if undo:
        say("reinstated", model, "It is back in service.")
    else:
        say(
            "retired",
            model,
            "A server that has loaded it goes on until it loads again. --undo brings it back.",
        )
    say("note", model, "If you serve with Triton, now run `convert-fleet triton`.")
