"""Ask a target's builder, on the node where it will run, what it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError
from pipeline.core.variants import BackendName, BuiltFor
from pipeline.runtime.runners.registry import get_backend
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import canonical_json

PROBE_FILE = "probe.json"


@dataclass(frozen=True)
class Probe(Stage[BuiltFor]):
    """Builds are keyed by its output, so a plan that finds it on record has no need to wake a GPU."""

    name = "probe"
    trusted_for_s = 7 * 24 * 3600

    backend: BackendName
    gpu: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    pinned_version: str | None = None  # the target's `version:`
    driver_version: str | None = None  # of the runtime beside the driver: an upgrade there probes again

    def run(self, workspace: Workspace) -> BuiltFor:
        found = self.ask()
        (workspace.out / PROBE_FILE).write_bytes(canonical_json(found))
        return found

    def ask(self) -> BuiltFor:
        found = get_backend(self.backend).probe()
        if self.pinned_version and not f"{found['version']}.".startswith(f"{self.pinned_version}."):
            raise FleetError(
                f"The target asks for {self.backend} {self.pinned_version}, "
                f"and the worker has {found['version']}",
                f"Install {TRAITS[self.backend].distributions[0]}=={self.pinned_version}.* on the workers, "
                "or change the target's `version`.",
            )
        return found
