"""What a lint finds. Backends of one dialect share a graph, so each finding says which builds it stops."""

from dataclasses import dataclass

from pipeline.core.variants import BackendName


@dataclass(frozen=True)
class Obstacle:
    text: str
    backend: BackendName | None = None  # None for every backend of the dialect
    compute_capability: int | None = None  # None for every GPU
    unless_plugins: bool = False
    remedy: str = "change the model, the precision or the target"  # a clause

    def stops(self, backend: BackendName, compute_capability: int | None, has_plugins: bool) -> bool:
        return (
            self.backend in (None, backend)
            and self.compute_capability in (None, compute_capability)
            and not (self.unless_plugins and has_plugins)
        )
