"""Turn a lowered graph into the artifact that a target deploys."""

import json
import shutil
from dataclasses import dataclass, field

from pipeline.conversion.engine.probe_stage import PROBE_FILE
from pipeline.conversion.engine.request import BuilderOptions, BuildRequest
from pipeline.core.errors import FleetError, StaleInputError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import Signature
from pipeline.core.variants import BackendName, BuiltFor
from pipeline.runtime.runners.protocol import PLUGINS_FOLDER
from pipeline.runtime.runners.registry import get_backend
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Builder


@dataclass(frozen=True)
class Built:
    built_for: BuiltFor  # what decides whether a machine can load the artifact
    is_refused: bool = False  # for several GPUs together. It may yet build for one of them.


@dataclass(frozen=True)
class Build(Stage[Built]):
    """Writes the backend's artifact file, and `plugins/`."""

    name = "build"

    backend: BackendName
    graph: Artifact
    signature: Artifact
    probe: Artifact
    compute_capability: int | None = None
    builder: Builder = field(default_factory=Builder)
    plugins: Artifact = field(default_factory=Artifact)  # the files that `builder.plugins` names
    also_for: tuple[int, ...] = ()  # further compute capabilities

    def __post_init__(self) -> None:
        # The libraries' content is in the key; their paths must not be.
        object.__setattr__(self, "builder", self.builder.model_copy(update={"plugins": ()}))

    def run(self, workspace: Workspace) -> Built:
        from pipeline.conversion.engine.builders import build
        from pipeline.conversion.graph.names import module_paths
        from pipeline.runtime.graph.storage import load_graph

        expected = json.loads((workspace.open(self.probe) / PROBE_FILE).read_text())
        if (found := get_backend(self.backend).probe()) != expected:
            raise StaleInputError(
                f"The build was planned for {_describe(expected)}, and this worker has {_describe(found)}",
                "Give every node of this target the same builder version and GPU, or narrow its `labels`.",
                digest=self.probe.digest,
            )
        if self.plugins.files:
            shutil.copytree(workspace.open(self.plugins), workspace.out / PLUGINS_FOLDER)
        graph = workspace.open(self.graph)
        request = BuildRequest(
            graph=graph / GRAPH_FILE,
            signature=Signature.load(workspace.open(self.signature)),
            out=workspace.out,
            compute_capability=self.compute_capability,
            also_for=self.also_for,
            options=BuilderOptions(**self.builder.model_dump(exclude={"plugins"})),
            shared=workspace.cache,
            module_paths=lambda: module_paths(load_graph(graph)),
        )
        try:
            return Built(build(self.backend, request))
        except FleetError:
            if not self.also_for:
                raise
            return Built({}, is_refused=True)  # as a result, so that it is not tried again in every run


def _describe(probe: BuiltFor) -> str:
    return ", ".join(f"{name} {value}" for name, value in sorted(probe.items()))
