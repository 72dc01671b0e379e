"""A user's callable as the input of a stage."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline import usercode
from pipeline.stages.base import NOT_IN_KEY
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Code:
    files: Artifact  # the module and the local files it imports; empty for an installed package
    entry: str  # module:callable
    args: Mapping[str, Any] = field(default_factory=dict)
    packages: Mapping[str, str] = field(default_factory=dict)  # versions of the installed packages it imports
    root: str = field(default="", metadata=NOT_IN_KEY)  # where the user keeps `files`

    @contextmanager
    def load(self, workspace: Workspace) -> Iterator[Callable[..., Any]]:
        """The callable with `args` bound. Whatever it returns is usable only inside the block."""
        with usercode.imported(workspace.open(self.files, shown_as=self.root), self.entry) as function:
            yield partial(function, **self.args)
