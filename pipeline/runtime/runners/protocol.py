"""What every backend does on a machine that serves: say what it is, and run an artifact."""

from pathlib import Path
from typing import Protocol

import numpy as np

from pipeline.core.variants import BuiltFor

# As in core/batches.py, which needs more than a bare GPU machine has.
Arrays = dict[str, np.ndarray]

# Beside an artifact: the plugin libraries that it needs in order to load.
PLUGINS_FOLDER = "plugins"


class Runner(Protocol):
    """A loaded artifact. The arrays that it returns are the caller's to keep."""

    runs_on: str  # the runtime and the device

    def __call__(self, inputs: Arrays) -> Arrays: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def probe(self) -> BuiltFor:
        """Whatever about this machine decides an artifact's content. `version` is the runtime's."""

    def load_refusal(self, built_for: BuiltFor) -> str | None:
        """Why this machine cannot load an artifact that was built for this, or None if it can."""

    def open(self, folder: Path, threads: int = 1) -> Runner:
        """Load the artifact in a release's folder. Raises UnschedulableError if nothing here can run it."""
