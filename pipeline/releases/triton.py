"""A Triton model repository that follows the current releases of one target and precision."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.backends.protocol import PLUGINS_FOLDER
from pipeline.backends.traits import GRAPH_FILE, TRAITS
from pipeline.errors import FleetError, NotFoundError, UsageError
from pipeline.releases.checkout import Checkout, check_out
from pipeline.releases.current import read_current
from pipeline.releases.manifest import Manifest, read_manifest
from pipeline.releases.sealed import DamagedError, seal, unseal
from pipeline.releases.triton_config import PLATFORMS, triton_config
from pipeline.store import Store
from pipeline.store.artifact import digest_of
from pipeline.tensors.golden_cases import read_case
from pipeline.tensors.signature import Signature
from pipeline.variants import Precision, Variant

CONFIG_FILE = "config.pbtxt"
RECORD_FILE = "release.json"  # in a version's folder, and written last
_REFUSALS = {
    "tensorrt-rtx": "Triton's TensorRT backend links TensorRT proper, and cannot load a TensorRT-RTX engine",
    "vulkan": "Triton has no backend that runs them",
}


@dataclass(frozen=True)
class Export:
    model: str
    outcome: Literal["written", "unchanged", "failed"]
    text: str


def write_repository(output: Store, target: str, precision: Precision, repository: Store) -> Iterator[Export]:
    """A model that fails keeps what it had, and the others go on."""
    releases: dict[str, tuple[str, Manifest]] = {}
    failures = []
    for model in output.folders("models"):
        variant = Variant(model, target, precision)
        try:
            if current := read_current(output, variant):
                folder = f"{variant.folder}/{current.release}"
                releases[model] = folder, read_manifest(output, folder)
        except (DamagedError, NotFoundError) as error:
            failures.append(Export(model, "failed", str(error)))
    if not releases and not failures:
        raise UsageError(
            f"{output.uri()} has no release for target {target} in {precision}", _choices(output)
        )
    for backend in {manifest.backend for _, manifest in releases.values()} - PLATFORMS.keys():
        raise UsageError(
            f"Target {target} holds {backend} releases. {_REFUSALS[backend]}",
            f"Use a target whose backend is {' or '.join(PLATFORMS)}.",
        )
    yield from failures
    for model, (folder, manifest) in releases.items():
        try:
            yield _export(output, model, folder, manifest, repository)
        except FleetError as error:
            yield Export(model, "failed", str(error))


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


def _export(output: Store, model: str, folder: str, manifest: Manifest, repository: Store) -> Export:
    artifact = TRAITS[manifest.backend].artifact
    # The longer name first: Triton may load a graph as soon as it appears, and needs its data file then.
    served = {
        name: manifest.files[name]
        for name in sorted(manifest.files, reverse=True)
        if name.startswith(artifact)
    }
    content = digest_of([served, manifest.files[GRAPH_FILE], manifest.signature])
    # Triton serves the highest version, so a number is never used twice, even after a write that was cut off.
    version = max((int(name) for name in repository.folders(model) if name.isdecimal()), default=0)
    record = _record(repository, f"{model}/{version}")
    sizes = {name: getattr(repository.stat(f"{model}/{version}/{name}"), "size", None) for name in served}
    unchanged = record.get("content") == content and all(
        sizes[name] == served[name]["size"] for name in served
    )
    if unchanged and repository.stat(f"{model}/{CONFIG_FILE}"):
        return Export(model, "unchanged", f"version {version}")

    version += not unchanged
    with check_out(output, folder) as release:
        config = _config(release)
        for name in () if unchanged else served:
            repository.upload(release.path / name, f"{model}/{version}/{name}")
    notes = [f"version {version}", *_write_config(repository, model, config, record.get("config"), version)]
    if any(name.startswith(f"{PLUGINS_FOLDER}/") for name in manifest.files):
        notes.append(f"Triton must preload the libraries in {output.uri(folder)}/{PLUGINS_FOLDER}")
    written = {"release": folder, "content": content, "config": _digest(config)}
    repository.write(f"{model}/{version}/{RECORD_FILE}", seal(written))
    return Export(model, "written", "; ".join(notes))


def _record(repository: Store, version_folder: str) -> dict[str, Any]:
    path = f"{version_folder}/{RECORD_FILE}"
    with suppress(NotFoundError, DamagedError):
        return unseal(repository.read(path), repository.uri(path))
    return {}


def _config(release: Checkout) -> bytes:
    manifest = release.manifest
    examples = [
        (
            {name: a.shape for name, a in case.inputs.items()},
            {name: a.shape for name, a in case.outputs.items()},
        )
        for case in map(read_case, release.golden_cases())
    ]
    signature = Signature.from_json(manifest.signature)
    return triton_config(
        manifest.model, manifest.backend, signature, release.path / GRAPH_FILE, examples
    ).encode()


def _write_config(
    repository: Store, model: str, config: bytes, last_written: str | None, version: int
) -> list[str]:
    """A user's edits stay for as long as the generated config is the same, and are then kept in a copy."""
    path, notes = f"{model}/{CONFIG_FILE}", []
    if repository.stat(path):
        found = repository.read(path)
        if found == config or last_written == _digest(config):
            return []
        if _digest(found) != last_written:
            repository.write(f"{path}.before-{version}", found)
            notes.append(f"its edited config was replaced, and is kept as {CONFIG_FILE}.before-{version}")
    repository.write(path, config)
    return notes


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
