"""What a recipe needs from whoever carries it out: a run does the work, a plan only looks in the cache."""

from dataclasses import dataclass
from typing import Protocol

from pipeline.core.variants import Precision
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.stage import Stage
from pipeline.store.artifact import Artifact, Result


class Steps(Protocol):
    """The stages of one model. Asking twice for the same stage, from anywhere, does the work once."""

    async def run(
        self, stage: Stage, *, target: str | None = None, precision: Precision | None = None, part: str = ""
    ) -> Result:
        """The stage's result. In a plan it may be pending, with no files and no info.

        `target` and `precision` label its report row. `part` tells apart the stages of one name and label.
        """

    async def fetch(self, uri: str, part: str) -> Result:
        """A user's folder, or a folder that holds only a user's file. Info has a hub source's `commit`."""

    async def code(self, reference: str, args: dict) -> Code:
        """The callable that the zoo names as `file.py:callable` or `package.module:callable`."""


@dataclass(frozen=True)
class Prepared:
    """What all the variants of a model share."""

    source: Result  # fetch
    described: Result  # signature/, assets/
    samples: Result  # calibration/, validation/, shapes/
    exported: Result  # model.onnx
    rewritten: Result  # model.onnx
    reference: Result  # validation/, shapes/

    @property
    def signature(self) -> Artifact:
        return self.described.artifact.subfolder("signature")
