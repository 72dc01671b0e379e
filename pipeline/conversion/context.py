"""What the recipe needs from whoever carries it out. A run does the work, and a plan only looks it up."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from pipeline.core.variants import Precision
from pipeline.scheduler.execution import Failure
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.inputs.fetch_stage import Fetch, Fetched
from pipeline.scheduler.jobs import Pin
from pipeline.scheduler.results import Eventual, Result
from pipeline.scheduler.stage import Stage

T = TypeVar("T")


class StageFailedError(Exception):
    def __init__(self, stage: str, failure: Failure, log: str | None = None) -> None:
        super().__init__(failure.message)
        self.stage = stage
        self.failure = failure
        self.log = log


class RejectedError(Exception):
    """Every stage ran, and what they made must not be published."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


class StartOverError(BaseException):
    """An earlier stage has to run again. Going through the recipe once more repeats nothing else.

    Like a cancellation, it passes the handlers that turn a variant's errors into its result.
    """


@dataclass
class Taken:
    """What a model's stages have taken from the user so far."""

    fetched: dict[str, str] = field(default_factory=dict)  # the digest of each input, by part
    code: dict[str, Code] = field(default_factory=dict)  # by the zoo's reference to it
    observed: dict[tuple[str, ...], Result] = field(default_factory=dict)  # by stage's name, graph and part


class Steps(Protocol):
    """The stages of one model. Asking twice for the same stage, from anywhere, does the work once."""

    reads: Taken

    @property
    def is_plan(self) -> bool: ...

    def for_graph(self, graph: str) -> Self:
        """The same steps, whose rows in the report name this graph."""

    async def run(
        self,
        stage: Stage[T],
        *,
        target: str | None = None,
        precision: Precision | None = None,
        part: str = "",
        pin: Pin | None = None,
    ) -> Eventual[T]:
        """`target` and `precision` label its row. `part` tells apart the stages of one name and label."""

    async def skip(
        self, stage: str, reason: str, *, target: str, precision: Precision, log: str = ""
    ) -> str | None:
        """Returns where the log was saved, relative to the run's folder."""

    async def listing(self, uri: str, part: str) -> Fetch:
        """What is at a location, of which nothing has been read."""

    async def fetch(self, files: str | Fetch, part: str) -> Eventual[Fetched]:
        """A user's folder, a folder that holds only a user's file, or the files of a listing."""

    async def code(self, reference: str, args: Mapping[str, Any]) -> Code:
        """The callable that the zoo names as `file.py:callable` or `package.module:callable`."""

    async def has(self, pin: Pin) -> bool:
        """Whether matching hardware is there now. A plan does not ask the cluster, and has none."""

    def ran_before(self, stage: Stage) -> bool:
        """With a result that may still stand."""


async def all_of(works: Iterable[Awaitable[T]]) -> list[T]:
    """All finish before any error is raised, so that a model with two faults always shows the same."""
    results: list[Any] = await asyncio.gather(*works, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
