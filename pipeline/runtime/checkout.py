"""A release as a local folder whose every file has been checked against its manifest."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import get_args

from pipeline.core.errors import NotFoundError, import_extra
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.layout import is_named_at_top, release_path
from pipeline.core.tasks import folder_of
from pipeline.core.variants import Precision
from pipeline.runtime.current import RELEASE_ID
from pipeline.runtime.golden_cases import GoldenCase, read_case
from pipeline.runtime.manifest import Manifest, release_id
from pipeline.runtime.runners.protocol import PLUGINS_FOLDER, Runner
from pipeline.runtime.runners.registry import get_backend, load_refusal
from pipeline.runtime.sealed import DamagedError
from pipeline.store import Store, is_local
from pipeline.store.artifact import file_sha256
from pipeline.store.folder import explained

REMEDY = "Copy the release again, roll back, or publish a new one with `convert-fleet run --force`."


@dataclass(frozen=True)
class Checkout:
    manifest: Manifest
    path: Path
    strangers: list[str]  # the URIs of files that the manifest does not list, and that nothing loads

    def folder(self, graph: str) -> Path:
        return self.path / folder_of(graph)

    def golden_cases(self, graph: str) -> list[GoldenCase]:
        folder, listed = self.folder(graph) / "golden", (self.path / name for name in self.manifest.files)
        return [read_case(file) for file in listed if (file.parent, file.suffix) == (folder, ".json")]

    def refusal(self) -> str | None:
        """Why this machine cannot load the artifacts, or None."""
        refusals = (
            load_refusal(self.manifest.backend, each.built_for) for each in self.manifest.graphs.values()
        )
        return next(filter(None, refusals), None)

    @contextmanager
    def runner(self, graph: str, *, emulated: bool, threads: int | None = None) -> Iterator[Runner]:
        """A graph's artifact, or if `emulated` the graph itself, run on the CPU as it was when checked."""
        threads = threads or os.cpu_count() or 1
        with ExitStack() as stack:
            folder = stack.enter_context(self._alone(graph))
            runner: Runner
            if emulated:
                import_extra("onnx_ir", "emulate", f"{self.refusal()} Running its graph on the CPU instead")
                from pipeline.runtime.runners.emulation import faithful_session

                runner = faithful_session(
                    folder, Path(stack.enter_context(tempfile.TemporaryDirectory())), threads
                )
            else:
                runner = get_backend(self.manifest.backend).open(folder, threads)
            yield stack.enter_context(closing(runner))

    @contextmanager
    def _alone(self, graph: str) -> Iterator[Path]:
        """A folder in which the graph's files have the names that runners look for."""
        if not is_named_at_top(graph):
            yield self.folder(graph)
            return
        with tempfile.TemporaryDirectory() as folder:
            for path in self.manifest.files_of(graph):
                (link := Path(folder, path)).parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to((self.path / release_path(graph, path)).absolute())
            yield Path(folder)


@contextmanager
def check_out(store: Store, folder: str) -> Iterator[Checkout]:
    """A release in a bucket is downloaded for the block.

    Raises DamagedError, naming each wrong file. One that cannot be read may be whole: that is a StoreError.
    """
    prefix = f"{folder}/" if folder else ""
    manifest = checked_manifest(store, prefix)
    with ExitStack() as stack:
        in_place = is_local(store.uri())
        path = Path(store.uri(folder) if in_place else stack.enter_context(tempfile.TemporaryDirectory()))
        problems = []
        for name, expected in manifest.files.items():
            try:
                with explained(path / name):
                    found = (
                        file_sha256(path / name) if in_place else store.download(prefix + name, path / name)
                    )
            except NotFoundError:
                problems.append(f"{store.uri(prefix + name)} is missing")
            else:
                if found != expected.sha256:
                    problems.append(f"{store.uri(prefix + name)} does not match its digest in the manifest")
        present = {entry.path.removeprefix(prefix) for entry in store.list(folder)}
        strangers = sorted(present - manifest.files.keys() - {MANIFEST_FILE})
        # Every library in these folders is loaded with an engine.
        plugins = tuple(f"{folder_of(graph)}{PLUGINS_FOLDER}/" for graph in manifest.graphs)
        unchecked_code = [name for name in strangers if name.startswith(plugins)]
        problems += [f"{store.uri(prefix + name)} is not in the manifest" for name in unchecked_code]
        if problems:
            raise DamagedError(".\n".join(problems), REMEDY)
        yield Checkout(manifest, path, [store.uri(prefix + name) for name in strangers])


def checked_manifest(store: Store, prefix: str) -> Manifest:
    """Raises DamagedError unless it is whole, and fits the place where it lies."""
    uri = store.uri(prefix + MANIFEST_FILE)
    try:
        data = store.read(prefix + MANIFEST_FILE)
    except NotFoundError:
        raise DamagedError(f"{uri} is missing", REMEDY) from None
    manifest = Manifest.from_bytes(data, uri)
    # A copy may have any name, but a folder that is named like a release must be that release.
    folder = PurePosixPath(uri).parent
    if RELEASE_ID.fullmatch(folder.name):
        if folder.name != release_id(data):
            raise DamagedError(f"{uri} does not have the digest that names its folder", REMEDY)
        in_an_output = folder.match("models/*/*/*/*") and folder.parent.name in get_args(Precision)
        if in_an_output and folder.parts[-4:-1] != manifest.variant:
            raise DamagedError(f"{store.uri(prefix)} is a release of {manifest.variant}", REMEDY)
    if manifest.graphs.keys() != set(manifest.task.graphs):
        raise DamagedError(f"{uri} does not list the graphs that its task runs", REMEDY)
    for name in map(PurePosixPath, manifest.files):
        if name.is_absolute() or ".." in name.parts:
            raise DamagedError(f"{uri} lists {name}, which is outside the release", REMEDY)
    return manifest
