"""A variant's current release, on its way into a Triton repository."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import get_args

from pipeline.core.tasks import ONLY_GRAPH
from pipeline.core.variants import Precision, Variant
from pipeline.runtime.checkout import Checkout, check_out
from pipeline.runtime.current import Current
from pipeline.runtime.manifest import Manifest
from pipeline.store import Store


@dataclass
class Shipment:
    output: Store
    variant: Variant
    current: Current
    manifest: Manifest
    is_recommended: bool = False  # and asked for as that, so that it may follow another precision
    downloads: ExitStack = field(default_factory=ExitStack)  # close it to remove them

    @property
    def folder(self) -> str:
        return f"{self.variant.folder}/{self.current.release}"

    @property
    def lineage(self) -> list[str]:
        """The folders of the variants whose versions it may follow or, once it is retired, remove."""
        is_any = self.is_recommended or self.current.retired
        precisions = get_args(Precision) if is_any else [self.variant.precision]
        return [self.variant._replace(precision=each).folder for each in precisions]

    @property
    def names(self) -> dict[str, str]:
        """The name in Triton of each graph."""
        model = self.variant.model
        return {graph: model if graph == ONLY_GRAPH else f"{model}-{graph}" for graph in self.manifest.graphs}

    @cached_property
    def checkout(self) -> Checkout:
        """Made only if something has to be written, and then once for all graphs."""
        return self.downloads.enter_context(check_out(self.output, self.folder))
