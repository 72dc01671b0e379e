"""The stage that records the truth: what the source itself computes."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.conversion.validate.original import as_a_function
from pipeline.core.batches import BATCH_FOLDERS, read_batches, write_batches
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Referenced:
    outputs: list[str]
    logits: list[str]  # the outputs that hold class scores


@dataclass(frozen=True, kw_only=True)
class Reference(ModelStage[Referenced]):
    """Writes a batch of outputs for each batch of `samples`: eager PyTorch's in fp32, or an ONNX source's."""

    name: ClassVar[str] = "reference"
    libraries: ClassVar[tuple[str, ...]] = (*ModelStage.libraries, "onnxruntime")

    signature: Artifact
    samples: Artifact  # validation/ and shapes/
    outputs: tuple[str | int, ...] = ()
    logits: tuple[str, ...] = ()

    def run(self, workspace: Workspace) -> Referenced:
        from pipeline.conversion.checkpoint.kinds import FOLDER_KINDS, kind_of

        samples, signature = workspace.open(self.samples), Signature.load(workspace.open(self.signature))
        with (
            self.open_source(workspace) as source,
            as_a_function(source, signature, self.outputs, workspace) as run,
        ):
            own_logits = kind_of(source) in FOLDER_KINDS  # its outputs named `...logits` are known to be that
            for folder in BATCH_FOLDERS:
                batches = read_batches(samples / folder)
                write_batches(workspace.out / folder, (replace(b, arrays=run(b.arrays)) for b in batches))
        outputs = next(read_batches(workspace.out / BATCH_FOLDERS[0])).arrays
        if unknown := [name for name in self.logits if name not in outputs]:
            raise ModelError(
                f"`logits` lists {', '.join(unknown)}, but the model's outputs are {', '.join(outputs)}",
                "Correct the name in the zoo.",
            )
        # Against such a reference, any graph would pass.
        if empty := [name for name, array in outputs.items() if array.size and np.isnan(array).all()]:
            raise ModelError(
                f"The model itself gives only NaN for {', '.join(empty)}",
                "Check the data, or without data each input's `range`; or leave it out with `outputs:`.",
            )
        # One value a sample is a score: there is no top class to agree on.
        classes = [name for name, array in outputs.items() if array.ndim > 1 and array.shape[-1] > 1]
        own = [name for name in classes if own_logits and name.endswith("logits")]
        return Referenced(list(outputs), list(self.logits) or own)
