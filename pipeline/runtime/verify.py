"""Proving releases on this machine: every digest, and then the golden cases."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pipeline.core.errors import FleetError, UsageError
from pipeline.core.filenames import GRAPH_FILE, MANIFEST_FILE
from pipeline.core.layout import release_path
from pipeline.core.tasks import ENCODER, folder_of
from pipeline.core.variants import Variant
from pipeline.core.wording import plural
from pipeline.runtime.checkout import Checkout, check_out
from pipeline.runtime.current import (
    CURRENT_FILE,
    RELEASE_ID,
    VALIDATIONS_FOLDER,
    WITHDRAWALS_FILE,
    Current,
    RetiredError,
)
from pipeline.runtime.judging.replay import proves_nothing, replay, signal_misses
from pipeline.runtime.manifest import NEWEST_FORMAT
from pipeline.runtime.recommendation import RECOMMENDED_FILE, Recommendation
from pipeline.runtime.retirement import RETIRED_FILE
from pipeline.runtime.sealed import DamagedError, unseal
from pipeline.store import Store

Verdict = Literal["passed", "graph only", "inconclusive", "digests only", "failed", "note"]
_BETTER_CASES = "Run the zoo again, with a `range` in which each input works or with `golden: validation`."


@dataclass(frozen=True)
class Finding:
    kind: Verdict
    subject: str
    text: str


@dataclass(frozen=True)
class _Replay:
    """What became of one graph's golden cases."""

    runs_on: str
    missed: list[str]
    telling: int  # the cases on which a wrong artifact would show
    blunt: list[str]  # the names of the others
    has_samples: bool


def verify(store: Store) -> Iterator[Finding]:
    """The store's root is an output, a folder under its `models/`, or a release."""
    if any(store.stat(name) for name in (MANIFEST_FILE, GRAPH_FILE, release_path(ENCODER, GRAPH_FILE))):
        yield from _release(store, "", store.uri(), with_cases=True)
        return
    folders = list(_variant_folders(store, "models" if "models" in store.folders() else ""))
    found, retired = False, False
    for folder in folders:
        try:
            for finding in _variant(store, folder):
                found = found or finding.kind != "note"
                yield finding
        except RetiredError:
            retired = True
            yield Finding("note", _subject(store, folder), "Not checked: its model is retired.")
    for target in sorted({posixpath.dirname(folder) for folder in folders if folder}):
        if store.stat(posixpath.join(target, RECOMMENDED_FILE)):
            yield from _recommended(store, target)
    for model in sorted({folder.rsplit("/", 2)[0] if folder.count("/") > 1 else "" for folder in folders}):
        for name in (WITHDRAWALS_FILE, RETIRED_FILE):
            if store.stat(path := posixpath.join(model, name)):
                yield from _sealed(store, path, _subject(store, model))
    if not found and retired:
        raise RetiredError(f"{store.uri()} holds only what is retired, so nothing was verified")
    if not found:
        raise UsageError(
            f"{store.uri()} holds no release, so nothing was verified",
            f"Give an output, a folder that has {CURRENT_FILE}, or one that has {MANIFEST_FILE}.",
        )


def _subject(store: Store, folder: str) -> str:
    return folder.removeprefix("models/") or store.uri()


def _recommended(store: Store, target: str) -> Iterator[Finding]:
    """Its variant has been verified with the others. It is named only where one target was asked for."""
    path = posixpath.join(target, RECOMMENDED_FILE)
    try:
        chosen = Recommendation.from_bytes(store.read(path), store.uri(path))
        if not store.stat(posixpath.join(target, chosen.precision, CURRENT_FILE)):
            cause = f"{store.uri(path)} names {chosen.precision}, which has no current release"
            raise DamagedError(cause, "Run the zoo again.")
    except FleetError as error:
        yield Finding("failed", _subject(store, target), str(error))
    else:
        if not target:
            yield Finding("note", chosen.precision, f"It is the recommended variant. {chosen.reason}")


def _variant_folders(store: Store, folder: str, levels: int = len(Variant._fields)) -> Iterator[str]:
    children = store.folders(folder)
    if any(map(RELEASE_ID.fullmatch, children)) or store.stat(posixpath.join(folder, CURRENT_FILE)):
        yield folder
    elif levels:
        for child in children:
            yield from _variant_folders(store, posixpath.join(folder, child), levels - 1)


def _variant(store: Store, folder: str) -> Iterator[Finding]:
    """Only the current release is replayed. The others have their digests checked, for a rollback."""
    subject = _subject(store, folder)
    releases = [name for name in store.folders(folder) if RELEASE_ID.fullmatch(name)]
    whole = [name for name in releases if store.stat(posixpath.join(folder, name, MANIFEST_FILE))]
    pointer = posixpath.join(folder, CURRENT_FILE)
    current = None
    try:
        if whole or store.stat(pointer):
            current = Current.from_bytes(store.read(pointer), store.uri(pointer)).release
    except RetiredError:
        raise
    except FleetError as error:
        yield Finding("failed", subject, str(error))
    for entry in store.list(posixpath.join(folder, VALIDATIONS_FOLDER)):
        yield from _sealed(store, entry.path, subject, NEWEST_FORMAT)
    if current:
        yield from _release(store, posixpath.join(folder, current), subject, with_cases=True)
    for name in releases:
        if name != current and name in whole:
            yield from _release(
                store, posixpath.join(folder, name), f"{subject}/{name[:12]}", with_cases=False
            )
        elif name != current:
            yield Finding(
                "note", f"{subject}/{name[:12]}", "Not checked: a publish that is under way or was cut off."
            )


def _sealed(store: Store, path: str, subject: str, newest: int = 1) -> Iterator[Finding]:
    try:
        unseal(store.read(path), store.uri(path), newest=newest)
    except FleetError as error:
        yield Finding("failed", subject, str(error))


def _release(store: Store, folder: str, subject: str, *, with_cases: bool) -> Iterator[Finding]:
    try:
        with check_out(store, folder) as release:
            if release.strangers:
                cause = ".\n".join(f"{uri} is not in the manifest" for uri in release.strangers)
                raise DamagedError(cause, "A release never changes: move what was added elsewhere.")
            digests = f"{len(release.manifest.files)} files match their digests."
            if not with_cases:
                yield Finding(
                    "digests only", subject, f"{digests} It is not current, so it was not replayed."
                )
                return
            if refusal := release.refusal():
                yield Finding("note", subject, f"This machine cannot load the artifact. {refusal}")
            kind, replayed = _replay_cases(release, emulated=bool(refusal))
            yield Finding(kind, subject, f"{digests} {replayed}")
    except FleetError as error:
        yield Finding("failed", subject, str(error))


def _replay_cases(release: Checkout, *, emulated: bool) -> tuple[Verdict, str]:
    replays = [_replay_graph(release, graph, emulated=emulated) for graph in release.manifest.graphs]
    if missed := [miss for each in replays for miss in each.missed]:
        remedy = "Its files are whole, so it computes otherwise on this machine: do not serve it here."
        raise FleetError(".\n".join(missed), remedy)
    said = []
    if telling := sum(each.telling for each in replays):
        verb = "passes" if telling == 1 else "pass"
        said.append(f"Its {plural(telling, 'golden case')} {verb} on {replays[0].runs_on}.")
    if blunt := ", ".join(name for each in replays for name in each.blunt):
        said.append(f"The made-up cases {blunt} saturate the model, and prove nothing. {_BETTER_CASES}")
    if any(each.has_samples for each in replays) and release.manifest.validation_data not in (None, "random"):
        said.append("They hold samples of the model's data.")
    if emulated:
        said.append("That was its graph: the artifact itself was not run.")
    is_proved = all(each.telling for each in replays)
    return "inconclusive" if not is_proved else "graph only" if emulated else "passed", " ".join(said)


def _replay_graph(release: Checkout, graph: str, *, emulated: bool) -> _Replay:
    cases, folder = release.golden_cases(graph), folder_of(graph)
    if not cases:
        raise FleetError(
            f"The release has no golden cases in {folder}golden/, so nothing proves it", _BETTER_CASES
        )
    metrics, limits = release.manifest.graphs[graph].metrics, release.manifest.tolerance
    with release.runner(graph, emulated=emulated) as run:
        answers = [run(case.inputs) for case in cases]
    missed = [
        f"{folder}golden/{case.name}.json on {run.runs_on}: {miss}"
        for case, answer in zip(cases, answers, strict=True)
        for miss in replay(case, answer, metrics, limits)
    ]
    missed += [f"{folder}golden/ on {run.runs_on}: {miss}" for miss in signal_misses(cases, answers, limits)]
    blunt = [folder + case.name for case in cases if proves_nothing(case, metrics, limits)]
    return _Replay(run.runs_on, missed, len(cases) - len(blunt), blunt, has_samples=not cases[0].measured)
