"""A Triton model repository that follows the current releases of one target and precision."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.conversion.release.withdrawals import is_withdrawn, read_withdrawals
from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError, NotFoundError, UsageError
from pipeline.core.tasks import Generating, folder_of
from pipeline.core.variants import Precision, Variant
from pipeline.operations.triton.model_folder import TritonModel, plans_in
from pipeline.operations.triton.needs import conflicts, newer_onnx_runtime, one_server
from pipeline.operations.triton.removal import remove
from pipeline.operations.triton.shipment import Shipment
from pipeline.reports.past_runs import PastRuns
from pipeline.runtime.current import read_current
from pipeline.runtime.manifest import read_manifest
from pipeline.runtime.recommendation import read_recommendation
from pipeline.runtime.runners.protocol import PLUGINS_FOLDER
from pipeline.runtime.sealed import DamagedError
from pipeline.store import Store


@dataclass(frozen=True)
class Shipped:
    model: str  # its name in the repository
    outcome: Literal["written", "unchanged", "removed", "skipped", "failed"]
    text: str
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Advice:
    """On the repository as a whole."""

    kind: Literal["note", "warning"]
    text: str


def advise(repository: Store) -> Iterator[Advice]:
    try:
        plans = plans_in(repository)
    except FleetError as error:
        yield Advice("warning", f"what its plans need could not be read: {error}")
        return
    if server := one_server(plans):
        yield Advice("note", f"its plans need a Triton with {server}")
    if causes := list(conflicts(plans)):
        remedy = "Build them alike and run this command again, or give each kind a repository of its own."
        yield Advice(
            "warning", "\n".join(["NO ONE TRITON CAN LOAD ALL OF ITS PLANS. They need:", *causes, remedy])
        )


def write_repository(
    output: Store,
    target: str,
    precision: Precision | Literal["recommended"],
    repository: Store,
    take_over: Collection[str] = (),
) -> Iterator[Shipped]:
    """A model that fails keeps what it had, and the others go on."""
    shipments, unshipped = [], []
    for model in output.folders("models"):
        try:
            if shipment := _shipment(output, model, target, precision):
                shipments.append(shipment)
            elif precision == "recommended" and output.folders(f"models/{model}/{target}"):
                unshipped.append(Shipped(model, "skipped", "no run has recommended a variant of it"))
        except (DamagedError, NotFoundError) as error:
            unshipped.append(Shipped(model, "failed", str(error)))
    if not shipments and not any(each.outcome == "failed" for each in unshipped):
        if unshipped:
            raise UsageError(
                f"{output.uri()} recommends no variant for target {target}", "Run the zoo again."
            )
        raise UsageError(
            f"{output.uri()} has no release for target {target} in {precision}", _choices(output)
        )
    for model in set(take_over) - {each.variant.model for each in shipments}:
        raise UsageError(
            f"--take-over {model}: {output.uri()} has no release of it for target {target} in {precision}",
            "Give the model's name in the zoo.",
        )
    shipper = _Shipper(repository, PastRuns(output), shipments, take_over)
    yield from unshipped
    for shipment in shipments:
        try:
            with shipment.downloads:
                results = shipper.ship(shipment)
        except FleetError as error:
            results = [Shipped(shipment.variant.model, "failed", str(error))]
        yield from results


def _shipment(
    output: Store, model: str, target: str, precision: Precision | Literal["recommended"]
) -> Shipment | None:
    if precision != "recommended":
        variant = Variant(model, target, precision)
    elif recommendation := read_recommendation(output, model, target):
        variant = Variant(model, target, recommendation.precision)
    else:
        return None
    if not (current := read_current(output, variant, even_retired=True)):
        return None
    manifest = read_manifest(output, f"{variant.folder}/{current.release}")
    return Shipment(output, variant, current, manifest, is_recommended=precision == "recommended")


class _Shipper:
    def __init__(
        self, repository: Store, past: PastRuns, shipments: Sequence[Shipment], take_over: Collection[str]
    ) -> None:
        self._repository, self._past, self._take_over = repository, past, take_over
        self._left = {each.variant for each in shipments if past.has_left(each.current, each.manifest)}
        self._claims: dict[str, set[str]] = defaultdict(set)  # the models that want each folder
        for shipment in shipments:
            # What has left may be of a backend that the target no longer has.
            is_gone = shipment.variant in self._left or shipment.current.retired
            if not is_gone and not isinstance(shipment.manifest.task, Generating):
                _require_a_platform(shipment)
                for name in shipment.names.values():
                    self._claims[name.casefold()].add(shipment.variant.model)
        self._unclaimed = [name for name in repository.folders() if name.casefold() not in self._claims]

    def ship(self, shipment: Shipment) -> list[Shipped]:
        """Graphs work only with those of their own release, so all are checked before one is written."""
        variant, repository = shipment.variant, self._repository
        if shipment.current.retired:
            return self._retire(shipment)
        if isinstance(shipment.manifest.task, Generating):
            return [self._refusal_to_generate(shipment)]
        models = [TritonModel(repository, shipment, graph) for graph in shipment.names]
        if variant in self._left and not (
            TRAITS[shipment.manifest.backend].triton_platform and any(m.follows_this_output() for m in models)
        ):
            cause = f"{variant} has left the zoo: no zoo's last full run in this output lists it"
            return [Shipped(variant.model, "skipped", cause)]
        self._require_names_of_its_own(shipment, models)
        alarms = _require_fit_to_ship(shipment, models, self._past)
        results: list[Shipped] = []
        with repository.exclusively():
            repository.tidy("")
            owners = {model.name: owner for model in models if (owner := model.other_owner())}
            if owners and variant.model not in self._take_over:
                raise FleetError(
                    ". ".join(
                        f"{repository.uri(n)} {owner}, and was left as it is" for n, owner in owners.items()
                    ),
                    f"Use another repository, or replace it with --take-over {shlex.quote(variant.model)}.",
                )
            for model in models:
                model.require_loadable()
            for model in models:
                try:
                    is_new, notes = model.update(is_ours=model.name not in owners)
                except FleetError as error:
                    if written := ", ".join(each.model for each in results if each.outcome == "written"):
                        cause = f"{model.name} was not written, and does not match the new {written}"
                        raise FleetError(f"{cause}: {error}", "Run this command again.") from error
                    raise
                notes += [*self._notes(shipment, model), *alarms]
                warnings = tuple(_new_demands(shipment, model, is_new=is_new))
                outcome: Literal["written", "unchanged"] = "written" if is_new else "unchanged"
                results.append(Shipped(model.name, outcome, "; ".join(notes), warnings))
        return results

    def _retire(self, shipment: Shipment) -> list[Shipped]:
        """Every folder that it wrote goes, even one of a graph that it no longer has."""
        model, repository, results = shipment.variant.model, self._repository, []
        any_graph = TritonModel(repository, shipment, next(iter(shipment.names)))
        with repository.exclusively():
            for name in repository.folders():
                if f"{name}-".startswith(f"{model}-") and any_graph.wrote(name):
                    notes = remove(repository, any_graph, name)
                    results.append(Shipped(name, "removed", "; ".join(["it is retired", *notes])))
        return results or [Shipped(model, "skipped", "it is retired")]

    def _refusal_to_generate(self, shipment: Shipment) -> Shipped:
        """It fails if the repository goes on serving the model as it was before it generated."""
        model, uri = shipment.variant.model, self._repository.uri
        cause = (
            "it generates text, and Triton would run one step for each request, with the whole cache sent "
            "both ways. Serve it with `pipeline.load(release).generate`"
        )
        any_graph = TritonModel(self._repository, shipment, next(iter(shipment.names)))
        if model in self._unclaimed and any_graph.wrote(model):
            return Shipped(model, "failed", f"{cause}. Delete {uri(model)} to stop serving an older release")
        return Shipped(model, "skipped", cause)

    def _require_names_of_its_own(self, shipment: Shipment, models: Sequence[TritonModel]) -> None:
        """A model named `clip-text` wants the folder of a graph of `clip`. Whichever has it keeps it."""
        for model in models:
            rivals = self._claims[model.name.casefold()] - {shipment.variant.model}
            if rivals and not model.follows_this_output():
                raise FleetError(
                    f"{shipment.variant.model} and {', '.join(sorted(rivals))} would both be written to "
                    f"{self._repository.uri(model.name)}",
                    "Rename one of them in the zoo.",
                )

    def _notes(self, shipment: Shipment, model: TritonModel) -> Iterator[str]:
        uri, plugins = self._repository.uri, folder_of(model.graph) + PLUGINS_FOLDER
        if shipment.is_recommended:
            yield f"{shipment.variant.precision} is recommended"
        if model.needs:
            yield f"needs {model.needs}"
            if model.needs.plugins:
                yield f"PLUGINS is your copy of {shipment.output.uri(shipment.folder)}/{plugins}"
        if shipment.variant in self._left:
            yield f"it has left the zoo: delete {uri(model.name)} to stop serving it"
        for name in self._unclaimed:
            may_be_its = (
                f"{name}-".startswith(f"{shipment.variant.model}-") and name not in shipment.names.values()
            )
            if may_be_its and model.wrote(name):
                yield f"the model once had other graphs: delete {uri(name)} to stop serving that old release"


def _new_demands(shipment: Shipment, model: TritonModel, *, is_new: bool) -> Iterator[str]:
    """Why the server that loaded the last version may refuse the one that was just written."""
    before, now = model.needed_before, model.needs
    if now is None and is_new:
        yield from filter(None, [newer_onnx_runtime(shipment.checkout.folder(model.graph))])
    elif before and now and before != now:
        what = f"needed {before}" if str(before) != str(now) else "had other plugins or another platform"
        yield f"The version before {what}. Change the server to match, or roll the model back."


def _require_a_platform(shipment: Shipment) -> None:
    traits = TRAITS[shipment.manifest.backend]
    if not traits.triton_platform:
        served = " or ".join(name for name, each in TRAITS.items() if each.triton_platform)
        raise UsageError(
            f"Target {shipment.variant.target} holds {traits.name} releases. {traits.triton_refusal}",
            f"Use a target whose backend is {served}.",
        )


def _require_fit_to_ship(shipment: Shipment, models: Sequence[TritonModel], past: PastRuns) -> list[str]:
    """What to say of an unfit release where the model is served already."""
    alarms, variant = [], shipment.variant
    if is_withdrawn(shipment.current, shipment.manifest, read_withdrawals(shipment.output, variant.model)):
        if not all(model.has_the_release() for model in models):
            raise FleetError(
                f"{variant} is of a checkpoint that a rollback withdrew, and was not written",
                "Roll it back too, or allow the checkpoint with `convert-fleet reinstate`.",
            )
        alarms.append("its checkpoint is WITHDRAWN: roll it back too")
    if fault := past.fault_of(variant, shipment.current.release):
        # Where it is served, this may be a rollback that has to arrive.
        if not any(model.follows_this_output() for model in models):
            raise FleetError(
                f"{fault} It was not added", "Roll back, or mend the cause and run the zoo again."
            )
        alarms.append(f"it NO LONGER PASSES: {fault}")
    return alarms


def _choices(output: Store) -> str:
    found = {
        f"{target} {precision}"
        for model in output.folders("models")[:20]
        for target in output.folders(f"models/{model}")
        for precision in output.folders(f"models/{model}/{target}")
    }
    return (
        f"It has {', '.join(sorted(found))}." if found else "Give the `output:` of a zoo that has been run."
    )
