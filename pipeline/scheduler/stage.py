"""What a stage is, and how its cache key is made."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, get_args

import msgspec
from pydantic import BaseModel

from pipeline.core.installed import installed_version
from pipeline.scheduler.implementation import implementation_digest
from pipeline.scheduler.results import Info, Result
from pipeline.store.artifact import Artifact, digest_of

if TYPE_CHECKING:
    from pipeline.scheduler.workspace import Workspace

T = TypeVar("T")
# Field metadata for what only words a message, and so must not change the key.
NOT_IN_KEY = {"in_key": False}


@dataclasses.dataclass(frozen=True)
class Stage(Generic[Info]):
    """A pure function of its fields. Subclasses are frozen dataclasses of artifacts and options."""

    name: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]] = ()  # distributions whose version can change the result
    cacheable: ClassVar[bool] = True  # false for a stage whose point is its effect on the output
    # For a stage that describes its worker: how long a result may spare a cluster the waking of that node.
    trusted_for_s: ClassVar[float | None] = None
    info_type: ClassVar[Any] = None  # the X of `Stage[X]`, by which a stored result is read

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            [cls.info_type] = get_args(base)

    def run(self, workspace: "Workspace") -> Info:
        """Write files to `workspace.out`, and return facts about them: a dataclass, or None."""
        raise NotImplementedError

    def for_the_driver(self, *, workers_share_its_machine: bool) -> Self | None:
        """The stage as the driver should run it itself, or None if it is a worker's."""
        return None

    def foresee(self) -> Result[Info] | None:
        """What running it would give, where a plan can tell without writing anything."""
        return None

    @property
    def subject(self) -> str | None:
        """What it keeps being about when its key changes within a run, by which its retries are counted."""
        return None

    @property
    def files_listed(self) -> int:
        """How many of a user's files its result names."""
        return 0

    def library_versions(self) -> dict[str, str | None]:
        return {name: installed_version(name) for name in self.libraries}

    def key_parts(self) -> dict[str, str]:
        """A digest for each thing that decides the result, so that a plan can say which one changed."""
        parts = {name: digest_of(value) for name, value in _keyed_fields(self).items()}
        parts["convert-fleet's code"] = implementation_digest(type(self))  # type: ignore[arg-type]
        parts["library versions"] = digest_of(self.library_versions())
        return parts


def plain(value: Any) -> Any:
    """The JSON form of a stage's field, with each artifact reduced to its digest."""
    if isinstance(value, Artifact):
        return value.digest
    if isinstance(value, BaseModel):
        return {name: plain(item) for name, item in value}
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    if dataclasses.is_dataclass(value):
        return _keyed_fields(value)
    if isinstance(value, Mapping):
        # Pairs, because order can matter: inputs may be passed by position.
        return [[plain(name), plain(item)] for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def found_in(value: Any, kind: type[T]) -> Iterator[T]:
    """Every instance of `kind` in a stage or one of its fields, at any depth."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from found_in(item, kind)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Artifact):
        yield from found_in(vars(value), kind)


def _keyed_fields(instance: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(instance) if field.metadata.get("in_key", True))
    return {name: plain(getattr(instance, name)) for name in names}
