"""A graph's inputs and outputs as Triton's backend finds them, which is what a config must say."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError
from pipeline.core.filenames import GRAPH_FILE, SCALARS_FILE
from pipeline.core.signature import Axis, TensorSpec
from pipeline.runtime.checkout import Checkout
from pipeline.runtime.golden_cases import GoldenCase
from pipeline.runtime.runners.onnxruntime import Session


@dataclass(frozen=True)
class Interface:
    """A dynamic dim that has no name is ""."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


def interface_of(release: Checkout, graph: str, cases: Sequence[GoldenCase]) -> Interface:
    """Raises if no config would let Triton load the artifact."""
    file, is_plan = release.folder(graph) / GRAPH_FILE, TRAITS[release.manifest.backend].builds
    declared = onnx.load(file, load_external_data=False).graph
    taken = {value.name: _spec(value) for value in declared.input}
    inputs = [
        _as_fixed_by(taken[spec.name], spec)
        for spec in release.manifest.graphs[graph].signature.inputs
        if spec.name in taken
    ]
    outputs = [_spec(value) for value in declared.output]
    del declared  # it holds the weights
    if is_plan:
        listed = file.with_name(SCALARS_FILE)
        scalars = json.loads(listed.read_text()) if SCALARS_FILE in release.manifest.files_of(graph) else ()
        inputs, outputs = (
            [replace(spec, shape=(1,)) if spec.name in scalars else spec for spec in specs]
            for specs in (inputs, [_with_rank(spec, cases) for spec in outputs])
        )
    else:
        # The backend wants exactly the optimized session's shapes, which may know more than the graph says.
        shapes = Session(file).output_shapes
        outputs = [
            replace(spec, shape=tuple("" if dim is None else dim for dim in shapes[spec.name]))
            for spec in outputs
        ]
    for role, specs in (("input", inputs), ("output", outputs)):
        for spec in specs:
            _require_loadable(f"the {role} {spec.name}", spec, is_plan=is_plan)
    return Interface(inputs, outputs)


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim)
    return TensorSpec(
        value.name, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)).name, shape
    )


def _as_fixed_by(declared: TensorSpec, spec: TensorSpec) -> TensorSpec:
    """A dim that has only one size may be a number in the graph."""
    fixed: dict[int, Axis] = {axis: size for axis, size in enumerate(declared.shape) if isinstance(size, int)}
    return replace(spec, shape=tuple(fixed.get(axis, dim) for axis, dim in enumerate(spec.shape)))


def _with_rank(output: TensorSpec, cases: Sequence[GoldenCase]) -> TensorSpec:
    if output.shape or not cases:
        return output
    return replace(output, shape=("",) * len(cases[0].outputs[output.name].shape))


def _require_loadable(what: str, spec: TensorSpec, *, is_plan: bool) -> None:
    if is_plan and not spec.shape:
        # The backend compares ranks, and the server allows neither empty dims nor an empty reshape here.
        raise FleetError(
            f"Triton's TensorRT backend cannot load a plan with a scalar, and {what} is one",
            "Run the zoo again, which builds it with the shape [1], or give it that shape in the model.",
        )
    if not is_plan and spec.dtype == "bfloat16":
        raise FleetError(
            f"Triton's ONNX Runtime backend has no type for {what}, which is bfloat16",
            "Cast it in the model.",
        )
    if 0 in spec.shape:
        raise FleetError(
            f"Triton allows no axis of size 0, and {what} has one",
            "Take it out of the model, or leave an output out with `outputs`.",
        )
