"""A user's callable as the input of a stage."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.scheduler.stage import NOT_IN_KEY, found_in
from pipeline.scheduler.usercode import (
    importing,
    watch,  # noqa: F401 - a result is only as sound as the watch that it ran under
)
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Code:
    files: Artifact  # the module and the local files it imports; empty for an installed package
    entry: str  # module:callable
    args: Mapping[str, Any] = field(default_factory=dict)
    packages: Mapping[str, str] = field(default_factory=dict)  # versions of the installed packages it imports
    # The folders that it imports from, as the driver names them, and which of `files` are in each.
    roots: Mapping[str, tuple[str, ...]] = field(default_factory=dict, metadata=NOT_IN_KEY)

    @contextmanager
    def load(self, workspace: Workspace) -> Iterator[Callable[..., Any]]:
        """The callable with `args` bound. Whatever it returns is usable only inside the block."""
        files, mirror = workspace.open(self.files), workspace.watch.mirror
        folders = [
            mirror.place(root, {name: files / name for name in names}) for root, names in self.roots.items()
        ]
        modules = {path.partition("/")[0].removesuffix(".py") for path in self.files.files}
        with workspace.watch.over():
            workspace.watch.calling(self.entry, self.args, folders)
            with importing.imported_from(folders, modules, self.entry, under=mirror.top) as function:
                yield partial(function, **self.args)


def codes_in(stage: Any) -> Iterator[Code]:
    return found_in(stage, Code)


def code_roots(stage: Any) -> tuple[str, ...]:
    return tuple(root for code in codes_in(stage) for root in code.roots)
