"""The commands that work on published releases."""

from collections import Counter
from typing import Annotated

import typer

from pipeline.cli.parameters import BucketsFrom, Output, argument, buckets_of, no_file, option
from pipeline.core.variants import Precision, Variant
from pipeline.core.wording import tally
from pipeline.store import open_store

ModelName = Annotated[str, argument("MODEL", "The model's name in the zoo.")]
TargetName = Annotated[str, option("NAME", "The target's name in the zoo.")]
PrecisionName = Annotated[Precision, typer.Option(help="The precision that it was built in.")]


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
        _say(finding.kind, finding.subject, finding.text)
    unproven = counts["graph only"] + counts["inconclusive"]
    if strict and unproven:
        _say("note", path, "Not every artifact was proven on this machine. --no-strict accepts that.")
    _finish(counts, failed=bool(counts["failed"] or (strict and unproven)))


def triton(
    output: Output,
    target: TargetName,
    precision: PrecisionName,
    to: Annotated[str, option("URI", "The model repository to write: a folder or an s3:// prefix.")],
    take_over: Annotated[
        list[str] | None, option("MODEL", "Write this model even if the repository has it from elsewhere.")
    ] = None,
    zoo: BucketsFrom = None,
) -> None:
    """Write releases to a Triton model repository.

    It takes each model's current release for one target and precision. Use it after each `run` or `rollback`.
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
        _say(export.outcome, export.model, export.text)
        for warning in export.warnings:
            _say("warning", export.model, warning)
    for advice in advise(repository):
        _say(advice.kind, repository.uri(), advice.text)
    _finish(counts, failed=bool(counts["failed"]))


def rollback(
    output: Output,
    model: ModelName,
    target: TargetName,
    precision: PrecisionName,
    release: Annotated[
        str | None, option("ID", "The id, or its start, of the release to go to. By default, the one before.")
    ] = None,
    zoo: BucketsFrom = None,
) -> None:
    """Make an earlier release the current one.

    The release that it replaces is withdrawn: no run publishes that checkpoint again until `reinstate` allows
    it. Example: `convert-fleet rollback out ranker --target l4 --precision int8`

    Exits with 0, or with 2 if there is no undamaged release to go back to.
    """
    from pipeline.operations.rollback import kept_its_checkpoint, roll_back, still_serving

    variant, store = Variant(model, target, precision), open_store(output, buckets_of(zoo))
    before, after = roll_back(store, variant, release)
    if after == before:
        _say("unchanged", variant, f"Release {after.release[:12]} is current already.")
        return
    hold = " No run publishes that checkpoint again until `convert-fleet reinstate` allows it."
    replaced = f"Release {after.release[:12]} ({after.status}) replaces {before.release[:12]}."
    _say("rolled back", variant, replaced + (hold if after.rolled_back else ""))
    if kept_its_checkpoint(store, model, before.release):
        _say("note", variant, "Both are of one checkpoint. If the checkpoint is at fault, roll back further.")
    for other in still_serving(store, model):
        _say("note", other, "Its current release is of a withdrawn checkpoint. Roll it back too.")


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
    from pipeline.operations import rollback

    lifted = rollback.reinstate(open_store(output, buckets_of(zoo)), model, release)
    for variant, name in dict.fromkeys((Variant(model, e.target, e.precision), e.release) for e in lifted):
        _say("reinstated", variant, f"Runs may publish the checkpoint of {name[:12]} again.")
    if not lifted:
        _say("unchanged", model, "Nothing is withdrawn.")


def _say(kind: str, subject: str | Variant, text: str) -> None:
    from pipeline.reports.views.terminal import STYLES, line, show

    first, *rest = f"{subject}: {text}".split("\n")
    show(
        [line(f"{kind:13}", STYLES.get(kind, "dim")) + line(first), *(line(" " * 13 + each) for each in rest)]
    )


def _finish(counts: Counter[str], *, failed: bool) -> None:
    from pipeline.reports.views.terminal import line, show

    show([line(f"{tally(counts)}.", "bold red" if failed else "bold")])
    raise typer.Exit(int(failed))
