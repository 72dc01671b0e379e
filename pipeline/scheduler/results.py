"""What a stage leaves behind, what stands in for that in a plan, and how it is stored."""

import json
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec

from pipeline.scheduler.usercode.seen import Seen
from pipeline.store.artifact import Artifact

Info = TypeVar("Info", covariant=True)
MANY_FILES = 100  # of a user's: too many to repeat for each model that shares them


@dataclass(frozen=True)
class Result(Generic[Info]):
    """A stage's files, and a few facts that are small enough for the driver to hold."""

    artifact: Artifact
    info: Info
    seen: Seen | None = None  # what a user's code read to make it


@dataclass(frozen=True)
class Pending:
    """In a plan, the result of a stage that has yet to run. Its artifact only gives later stages a key."""

    artifact: Artifact
    info: None = None


Eventual: TypeAlias = Result[Info] | Pending


class StageRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A result as the cache holds it."""

    artifact: Artifact
    info: Any  # JSON, whose type only the stage knows
    wall_s: float
    seen: Seen | None = None

    @classmethod
    def of(cls, result: Result[Any], wall_s: float) -> "StageRecord":
        info = json.loads(json.dumps(msgspec.to_builtins(result.info)))
        return cls(result.artifact, info, wall_s, result.seen)

    def result_as(self, info_type: type[Info]) -> Result[Info]:
        return Result(self.artifact, msgspec.convert(self.info, info_type), self.seen)


class LongRecord(msgspec.Struct, frozen=True):
    """Where to find a record that names many of a user's files."""

    key: str
    digest: str  # of its artifact
