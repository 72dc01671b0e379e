"""What a stage is, and how its cache key is made."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from pipeline.installed import installed_version
from pipeline.store.artifact import Artifact, digest_of

if TYPE_CHECKING:
    from pipeline.stages.workspace import Workspace

# Field metadata for what only words a message, and so must not change the key.
NOT_IN_KEY = {"in_key": False}


@dataclasses.dataclass(frozen=True)
class Stage:
    """A pure function of its fields. Subclasses are frozen dataclasses of artifacts and options."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when the same inputs would give another result
    libraries: ClassVar[tuple[str, ...]] = ()  # distributions whose version can change the result
    cacheable: ClassVar[bool] = True  # false for a stage whose point is its effect on the output

    def run(self, workspace: "Workspace") -> dict[str, Any]:
        """Write files to `workspace.out`, and return facts about them as JSON values."""
        raise NotImplementedError

    def library_versions(self) -> dict[str, str | None]:
        return {name: installed_version(name) for name in self.libraries}

    def key_parts(self) -> dict[str, str]:
        """A digest for each thing that decides the result, so that a plan can say which one changed."""
        parts = {
            **_keyed_fields(self),
            "stage version": [self.name, self.version],
            "library versions": self.library_versions(),
        }
        return {name: digest_of(value) for name, value in parts.items()}


def plain(value: Any) -> Any:
    """The JSON form of a stage's field, with each artifact reduced to its digest."""
    if isinstance(value, Artifact):
        return value.digest
    if isinstance(value, BaseModel):
        return {name: plain(item) for name, item in value}
    if dataclasses.is_dataclass(value):
        return _keyed_fields(value)
    if isinstance(value, Mapping):
        # Pairs, because order can matter: inputs may be passed by position.
        return [[plain(name), plain(item)] for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def _keyed_fields(instance: Any) -> dict[str, Any]:
    fields = dataclasses.fields(instance)
    return {f.name: plain(getattr(instance, f.name)) for f in fields if f.metadata.get("in_key", True)}
