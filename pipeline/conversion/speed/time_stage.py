"""Timing an artifact in turns with the same model's fp32, on their target's hardware."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, field
from typing import Self

from pipeline.conversion.speed.latency import clock_for, latencies_ms
from pipeline.conversion.speed.tokens import opened, token_latencies_ms
from pipeline.conversion.validate.generation.trials import read_trials
from pipeline.core.backends import TRAITS
from pipeline.core.batches import read_batches
from pipeline.core.variants import BackendName
from pipeline.runtime.runners.registry import get_backend
from pipeline.scheduler.stage import NOT_IN_KEY, Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Timed:
    variant_ms: float
    fp32_ms: float
    fp32_bytes: int  # of its artifact

    @property
    def speedup(self) -> float:
        return self.fp32_ms / self.variant_ms

    @classmethod
    def total(cls, graphs: Sequence[Self]) -> Self:
        return cls(*map(sum, zip(*map(astuple, graphs), strict=True)))


@dataclass(frozen=True)
class Time(Stage[Timed]):
    """Apart from `validate`, so that nothing that befalls the fp32 can fail the variant."""

    name = "time"

    backend: BackendName
    variant: Artifact  # these two are laid out as releases are
    exact: Artifact
    corners: Artifact
    gpu: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    def library_versions(self) -> dict[str, str | None]:
        return TRAITS[self.backend].versions_that_run_it()

    def run(self, workspace: Workspace) -> Timed:
        backend, optimum = get_backend(self.backend), next(read_batches(workspace.open(self.corners)))
        with (
            closing(backend.open(workspace.open(self.variant), threads=1)) as variant,
            closing(backend.open(workspace.open(self.exact), threads=1)) as exact,
        ):
            variant_ms, fp32_ms = latencies_ms([variant, exact], optimum.arrays, clock_for(self.backend))
        return Timed(variant_ms, fp32_ms, _deployed_bytes(self.backend, self.exact))


@dataclass(frozen=True)
class TimeTokens(Stage[Timed]):
    """The same for a model that generates: what counts is the time of a token, through the cache."""

    name = Time.name

    backend: BackendName
    signatures: Mapping[str, Artifact]  # these three by graph
    variant: Mapping[str, Artifact]
    exact: Mapping[str, Artifact]
    trials: Artifact
    gpu: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    def library_versions(self) -> dict[str, str | None]:
        return TRAITS[self.backend].versions_that_run_it()

    def run(self, workspace: Workspace) -> Timed:
        trial = next(read_trials(workspace.open(self.trials)))
        with (
            opened(workspace, self.backend, self.signatures, self.variant, threads=1) as variant,
            opened(workspace, self.backend, self.signatures, self.exact, threads=1) as exact,
        ):
            variant_ms, fp32_ms = token_latencies_ms([variant, exact], trial, clock_for(self.backend))
        return Timed(
            variant_ms, fp32_ms, sum(_deployed_bytes(self.backend, each) for each in self.exact.values())
        )


def _deployed_bytes(backend: BackendName, files: Artifact) -> int:
    return sum(blob.size for path, blob in files.files.items() if path.startswith(TRAITS[backend].artifact))


@dataclass(frozen=True)
class GiveUpTiming(Stage[str]):
    """Keeps the cause. No failure is cached, so an fp32 that cannot be built would be tried every night."""

    name = Time.name

    variant: Artifact
    graph: Artifact
    conditions: str  # what a user may change to make it work
    cause: str = field(default="", metadata=NOT_IN_KEY)

    def for_the_driver(self, *, workers_share_its_machine: bool) -> Self:
        return self

    def run(self, workspace: Workspace) -> str:
        return self.cause
