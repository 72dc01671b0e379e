"""Remembering which files a hub repository has, so that the hub need not be asked again."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Protocol

import msgspec

from pipeline.core.errors import StoreError
from pipeline.store.artifact import digest_of
from pipeline.store.folder import FolderStore


@dataclass(frozen=True)
class Tree:
    commit: str
    sizes: dict[str, int]  # of every file


class Notes(Protocol):
    """A place that outlives the machine, as a cluster's driver may be new each night."""

    def read_shared(self, name: str) -> bytes | None: ...

    def write_shared(self, name: str, data: bytes) -> None: ...


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


class Trees:
    """Kept under HF_HOME, beside the files. That of a pinned commit, which never changes, is noted too."""

    def __init__(self, hub: ModuleType, repo: str, notes: Notes | None) -> None:
        self._hub, self._repo, self._notes = hub, repo, notes
        self._home = FolderStore(Path(hub.constants.HF_ASSETS_CACHE, "convert-fleet").absolute())

    def recall(self, revision: str) -> Tree | None:
        if not is_commit(revision):
            return self._at_home(revision) or self._downloaded(revision)
        noted = _parsed(self._notes.read_shared(self._name(revision))) if self._notes else None
        tree = noted or self._at_home(revision) or self._downloaded(revision)
        if tree and not (noted and self._at_home(revision)):
            self.remember(revision, tree)
        return tree

    def remember(self, revision: str, tree: Tree) -> None:
        """A failure only costs a look-up."""
        data = msgspec.json.encode(tree)
        with suppress(StoreError):
            for name in {revision, tree.commit}:
                self._home.write(self._name(name), data)
        if self._notes and is_commit(revision):
            with suppress(StoreError):
                self._notes.write_shared(self._name(revision), data)

    def _name(self, revision: str) -> str:
        return f"hub-{digest_of([self._repo, revision])}.json"

    def _at_home(self, revision: str) -> Tree | None:
        try:
            return _parsed(self._home.read(self._name(revision)))
        except StoreError:
            return None

    def _downloaded(self, revision: str) -> Tree | None:
        """What `hf download` listed. The files that happen to be cached may be only part of a model."""
        if not hasattr(self._hub, "get_cached_repo_tree"):
            return None
        try:
            files = self._hub.get_cached_repo_tree(self._repo, revision=revision)
            folder = Path(self._hub.constants.HF_HUB_CACHE, f"models/{self._repo}".replace("/", "--"))
            commit = revision if is_commit(revision) else (folder / "refs" / revision).read_text()
        except (self._hub.errors.CachedRepoTreeNotFoundError, OSError, ValueError):
            return None
        return Tree(commit, {file.path: file.size for file in files})


def _parsed(data: bytes | None) -> Tree | None:
    try:
        return msgspec.json.decode(data or b"", type=Tree)
    except msgspec.DecodeError:
        return None
