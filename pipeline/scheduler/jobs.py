"""What the planner asks of whoever runs stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from pipeline.core import hardware
from pipeline.scheduler.execution import Execution
from pipeline.scheduler.inputs.code import code_roots
from pipeline.scheduler.stage import Stage


@dataclass(frozen=True)
class Pin:
    """The nodes that a target's stages must run on."""

    uses_gpu: bool
    gpu: str | None
    labels: tuple[tuple[str, str], ...]
    wait: float

    @property
    def selectors(self) -> list[hardware.Selector]:
        return hardware.selectors(self.gpu, dict(self.labels))

    def matches(self, labels: Mapping[str, str]) -> bool:
        return any(hardware.labels_match(selector, labels) for selector in self.selectors)

    def __str__(self) -> str:
        labelled = ", ".join(f"{key}={value}" for key, value in self.labels)
        gpu = f"{self.gpu or 'a'} GPU" if self.uses_gpu else ""
        return " and ".join(filter(None, [gpu, labelled and f"the labels {labelled}"]))


@dataclass(frozen=True)
class Job:
    stage: Stage
    key: str
    priority: int  # lower goes first
    checkpoint_bytes: int
    timeout: float
    pin: Pin | None = None
    cpus: int | None = None  # these two are estimated where the zoo does not give them
    memory: int | None = None

    @cached_property
    def code_roots(self) -> tuple[str, ...]:
        return code_roots(self.stage)

    @cached_property
    def identity(self) -> str:
        """Within a run. Equal code in two folders has one key, and yet may find other files beside it."""
        return " ".join((self.key, *self.code_roots))

    @property
    def conditions(self) -> tuple[object, ...]:
        """What is in no key, and yet can make a stage fail."""
        return self.cpus, self.memory, self.timeout, self.pin


class Executor(Protocol):
    @property
    def is_cluster(self) -> bool:
        """Whether its workers can change while the driver's machine does not."""

    async def execute(self, job: Job, on_start: Callable[[], None]) -> Execution: ...

    async def has(self, pin: Pin) -> bool:
        """Whether matching hardware is there now."""
