"""What the stages that open a model's source have in common."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from pipeline.conversion.checkpoint.source import Loading, Source
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.results import Info
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True, kw_only=True)
class ModelStage(Stage[Info]):
    libraries: ClassVar[tuple[str, ...]] = ("torch", "transformers", "timm")
    # Only for making the graph. What it is compared with is the adapter as it was trained.
    merges_adapter: ClassVar[bool] = False

    source: Artifact
    code: Code | None = None  # the architecture's factory
    loading: Loading = field(default_factory=Loading)
    graph: str = ONLY_GRAPH  # which of the model's graphs the stage is about
    location: str = field(default="", metadata=NOT_IN_KEY)  # where the user keeps `source`

    @contextmanager
    def open_source(self, workspace: Workspace) -> Iterator[Source]:
        """A module made from the source is usable only inside the block, while its code is imported."""
        with ExitStack() as stack:
            if self.loading.trust_pickle or self.loading.trust_remote_code:
                stack.enter_context(workspace.watch.over())
            factory = stack.enter_context(self.code.load(workspace)) if self.code else None
            folder = workspace.open(self.source, shown_as=self.location)
            yield Source(folder, factory, self.loading, self.graph, self.merges_adapter)
