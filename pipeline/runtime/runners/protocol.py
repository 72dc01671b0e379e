"""What every backend does on a machine that serves: say what it is, and run an artifact."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pipeline.core.variants import BuiltFor

# As in core/batches.py, which needs more than a bare GPU machine has.
Arrays = dict[str, np.ndarray]

# Beside an artifact: the plugin libraries that it needs in order to load.
PLUGINS_FOLDER = "plugins"

# The tensors of a graph that generates.
PAST, PRESENT, LOGITS = "past_key_values.", "present.", "logits"


class Runner(Protocol):
    """A loaded artifact. The arrays that it returns are the caller's to keep."""

    runs_on: str  # the runtime and the device

    def __call__(self, inputs: Arrays) -> Arrays: ...

    def close(self) -> None: ...


def past_of(output: str) -> str | None:
    """The input that takes this output in the next call, or None if it is no part of the cache."""
    return PAST + output.removeprefix(PRESENT) if output.startswith(PRESENT) else None


class Cache(Protocol):
    """The keys and values of one batch of sequences. One thread uses it at a time; a runner may have many."""

    def extend(self, runner: Any, inputs: Arrays, *, last_only: bool) -> np.ndarray:
        """Run a graph, keep its `present.*`, and return its logits: [batch, 1, vocabulary] if `last_only`.

        The runner is the one that made this cache, or that of the step graph of the same model. What is kept
        is fed as `past_key_values.*`. `inputs` has the rest, with an empty past in a decoder's first call.
        """

    def close(self) -> None: ...


@runtime_checkable
class KeepsCache(Protocol):
    """A runner that has a better place for the cache than arrays that go in and out."""

    def new_cache(self, capacity: int) -> Cache:
        """An empty cache that will hold at most this many positions."""


class Backend(Protocol):
    def probe(self) -> BuiltFor:
        """Whatever about this machine decides an artifact's content. `version` is the runtime's."""

    def load_refusal(self, built_for: BuiltFor) -> str | None:
        """Why this machine cannot load an artifact that was built for this, or None if it can."""

    def open(self, folder: Path, threads: int = 1) -> Runner:
        """Load the artifact in a release's folder. Raises UnschedulableError if nothing here can run it."""
