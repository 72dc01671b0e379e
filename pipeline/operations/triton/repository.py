"""A Triton model repository that follows the current releases of one target and precision."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from pipeline.convert.release.withdrawals import is_withdrawn, read_withdrawals
from pipeline.core.errors import FleetError, NotFoundError, UsageError
from pipeline.core.variants import Precision, Variant
from pipeline.operations.triton.config import PLATFORMS
from pipeline.operations.triton.model_folder import TritonModel
from pipeline.reports.past_runs import PastRuns
from pipeline.runtime.current import Current, read_current
from pipeline.runtime.manifest import Manifest, read_manifest
from pipeline.runtime.runners.protocol import PLUGINS_FOLDER
from pipeline.runtime.sealed import DamagedError
from pipeline.store import Store

_REFUSALS = {
    "tensorrt-rtx": "Triton's TensorRT backend links TensorRT proper, and cannot load a TensorRT-RTX engine",
    "vulkan": "Triton has no backend that runs them",
}


@dataclass(frozen=True)
class Export:
    model: str
    outcome: Literal["written", "unchanged", "skipped", "failed"]
    text: str


def write_repository(
    output: Store, target: str, precision: Precision, repository: Store, take_over: Collection[str] = ()
) -> Iterator[Export]:
    """A model that fails keeps what it had, and the others go on."""
    releases: dict[Variant, tuple[Current, Manifest]] = {}
    failures = []
    for model in output.folders("models"):
        variant = Variant(model, target, precision)
        try:
            if current := read_current(output, variant):
                releases[variant] = current, read_manifest(output, f"{variant.folder}/{current.release}")
        except (DamagedError, NotFoundError) as error:
            failures.append(Export(model, "failed", str(error)))
    if not releases and not failures:
        raise UsageError(
            f"{output.uri()} has no release for target {target} in {precision}", _choices(output)
        )
    for model in set(take_over) - {variant.model for variant in releases}:
        raise UsageError(
            f"--take-over {model}: {output.uri()} has no release of it for target {target} in {precision}",
            "Check the model's name.",
        )
    past = PastRuns(output)
    left = {variant for variant, (_, manifest) in releases.items() if past.has_left(variant, manifest.run_id)}
    # What has left may be of a backend that the target no longer has.
    backends = {releases[variant][1].backend for variant in releases.keys() - left}
    for backend in backends - PLATFORMS.keys():
        raise UsageError(
            f"Target {target} holds {backend} releases. {_REFUSALS[backend]}",
            f"Use a target whose backend is {' or '.join(PLATFORMS)}.",
        )
    yield from failures
    for variant, (current, manifest) in releases.items():
        folder = TritonModel(repository, output, variant, current, manifest)
        try:
            if variant in left and not (manifest.backend in PLATFORMS and folder.follows_this_output()):
                cause = f"{variant} has left the zoo: no zoo's last full run in this output lists it"
                export = Export(variant.model, "skipped", cause)
            else:
                export = _export(folder, past, has_left=variant in left, take_over=variant.model in take_over)
        except FleetError as error:
            export = Export(variant.model, "failed", str(error))
        yield export


def _export(model: TritonModel, past: PastRuns, *, has_left: bool, take_over: bool) -> Export:
    alarms = _require_fit_to_ship(model, past)
    written, notes = model.update(take_over=take_over)
    if written and any(name.startswith(f"{PLUGINS_FOLDER}/") for name in model.manifest.files):
        notes.append(
            f"Triton must preload the libraries in {model.output.uri(model.release)}/{PLUGINS_FOLDER}"
        )
    if has_left:
        notes.append(f"it has left the zoo: delete {model.repository.uri(model.name)} to stop serving it")
    return Export(model.name, "written" if written else "unchanged", "; ".join(notes + alarms))


def _require_fit_to_ship(model: TritonModel, past: PastRuns) -> list[str]:
    """What to say of an unfit release where the model is served already."""
    alarms = []
    if is_withdrawn(model.current, model.manifest, read_withdrawals(model.output, model.name)):
        if not model.has_the_release():
            raise FleetError(
                f"{model.variant} is of a checkpoint that a rollback withdrew, and was not written",
                "Roll it back too, or allow the checkpoint with `convert-fleet reinstate`.",
            )
        alarms.append("its checkpoint is WITHDRAWN: roll it back too")
    if fault := past.fault_of(model.variant, model.current.release):
        if not model.follows_this_output():  # where it does, this may be a rollback that has to arrive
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
