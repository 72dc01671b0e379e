"""Made-up golden cases for a graph that generates: one small call in each of its profiles."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pipeline.conversion.release.golden.golden_stage import Cases
from pipeline.core.batches import Arrays
from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import Signature
from pipeline.runtime.golden_cases import GoldenCase, write_case
from pipeline.runtime.judging.replay import figures_on
from pipeline.runtime.runners.protocol import LOGITS
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

_SEED = 2000
_SIZE = 3  # of each dim, where its profile allows: every token brings a vocabulary of logits
_SMALL_BYTES = 1 << 20
_SCALE = 0.25  # larger keys would make attention hinge on the last bit


@dataclass(frozen=True)
class GoldenCalls(Stage[Cases]):
    """The answers are those of the variant's own graph, since noise for a cache is far from any real text.

    It is not given the user's samples, so it cannot pass one on.
    """

    name = "golden"
    libraries = ("numpy", "onnxruntime")

    signature: Artifact
    graph: Artifact

    def run(self, workspace: Workspace) -> Cases:
        from pipeline.runtime.runners.emulation import faithful_session

        signature, written = Signature.load(workspace.open(self.signature)), False
        run = faithful_session(workspace.open(self.graph), workspace.scratch, workspace.threads)
        for number, profile in enumerate(signature.profiles):
            sizes = {dim: min(max(_SIZE, bounds.min), bounds.max) for dim, bounds in profile.items()}
            case = _case(f"profile{number}", signature, sizes)
            if "batch" in sizes and case.size > _SMALL_BYTES:
                case = _case(case.name, signature, sizes | {"batch": profile["batch"].min})
            case = replace(case, outputs=run(case.inputs))
            measured = figures_on([case], [case.outputs], case.outputs.keys() & {LOGITS})
            if not any(figures.problem for figures in measured.values()):
                write_case(workspace.out, replace(case, measured=measured))
                written = True
        return Cases(written)


def _case(name: str, signature: Signature, sizes: Mapping[str, int]) -> GoldenCase:
    inputs: Arrays = made_up_inputs(signature, sizes, _SEED)
    for key, array in inputs.items():
        if key.endswith("attention_mask"):
            array.fill(1)
        elif array.dtype.kind == "f":
            array *= _SCALE
    if "position_ids" in inputs:
        inputs["position_ids"][:] = np.arange(inputs["attention_mask"].shape[1])[
            -inputs["input_ids"].shape[1] :
        ]
    return GoldenCase(name, inputs, {}, len(next(iter(inputs.values()))))
