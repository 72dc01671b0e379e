"""The cases with which a release proves itself on another machine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.errors import ModelError
from pipeline.stages.base import Stage
from pipeline.stages.workspace import Workspace
from pipeline.store.artifact import Artifact
from pipeline.tensors.signature import Signature

MAX_CASE_BYTES = 16 << 20  # a case at a maximum shape is left out above this, inputs and outputs together


@dataclass(frozen=True)
class MakeUpInputs(Stage):
    """Writes `shapes/`, as the samples stage does, with none of the user's data in it."""

    name = "synthesize"
    libraries = ("numpy",)

    signature: Artifact

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.tensors.batches import Batch, write_batches
        from pipeline.tensors.made_up import made_up_inputs

        signature = Signature.load(workspace.open(self.signature))
        batches = (Batch(name, made_up_inputs(signature, sizes), 1, 1) for name, sizes in signature.cases())
        write_batches(workspace.out / "shapes", batches)
        return {}


@dataclass(frozen=True)
class Golden(Stage):
    """Writes a golden case for each batch of `inputs`, with its batch of `reference` as the outputs."""

    name = "golden"

    inputs: Artifact
    reference: Artifact
    # For inputs that validation has not seen: each case then records this graph's error on it.
    graph: Artifact | None = None

    def run(self, workspace: Workspace) -> dict[str, Any]:
        from pipeline.precision.emulation import faithful_session
        from pipeline.tensors.batches import read_batches
        from pipeline.tensors.golden_cases import GoldenCase, write_case
        from pipeline.validation.replay import figures_on

        run = self.graph and faithful_session(
            workspace.open(self.graph), workspace.scratch, workspace.threads
        )
        inputs, reference = workspace.open(self.inputs), workspace.open(self.reference)
        written = []
        for batch, expected in zip(read_batches(inputs), read_batches(reference), strict=True):
            size = sum(array.nbytes for array in (*batch.arrays.values(), *expected.arrays.values()))
            if batch.name.endswith("max") and size > MAX_CASE_BYTES:
                continue
            case = GoldenCase(batch.name, batch.arrays, expected.arrays, batch.size)
            if run:
                case = replace(case, measured=figures_on(case, run))
                _require_comparable(case.measured)
            write_case(workspace.out, case)
            written.append(case.name)
        return {"cases": written}


def _require_comparable(measured: Mapping[str, Mapping[str, Any]]) -> None:
    """A release with such a case could never pass `verify`."""
    for name, figures in measured.items():
        if "problem" in figures:
            raise ModelError(
                f"On the made-up inputs of `golden: synthetic`, output {name} {figures['problem']}",
                "Give each input a `range` in which the model works, or use `golden: validation`.",
            )
