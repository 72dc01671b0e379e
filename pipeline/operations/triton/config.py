"""A release's `config.pbtxt` for Triton."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.text_encoding import CEscape

from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import Signature, TensorSpec, dims_in, is_sum
from pipeline.runtime.checkout import Checkout

_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}

# The shape of each input and output, in one call that is known to be right.
Example = tuple[Mapping[str, Sequence[int]], Mapping[str, Sequence[int]]]


def config_of(release: Checkout, graph: str, name: str) -> str:
    traits, signature = TRAITS[release.manifest.backend], release.manifest.graphs[graph].signature
    examples = [(_shapes(case.inputs), _shapes(case.outputs)) for case in release.golden_cases(graph)]
    taken, outputs = _graph_interface(release.folder(graph) / GRAPH_FILE, examples)
    inputs = [spec for spec in signature.inputs if spec.name in taken]
    max_batch_size = _max_batch_size(signature, inputs, outputs, examples)
    if traits.gpu != "none":
        profiles = ", ".join(f'"{index}"' for index in range(len(signature.profiles)))
        placement = f"kind: KIND_GPU profile: [ {profiles} ]" if signature.profiles[1:] else "kind: KIND_GPU"
    else:
        placement = "kind: KIND_CPU"  # where it was validated
    return "".join(
        [
            f"name: {_quoted(name)}\n",
            f'platform: "{traits.triton_platform}"\n',
            f"max_batch_size: {max_batch_size}\n",
            *(_tensor("input", spec, max_batch_size > 0) for spec in inputs),
            *(_tensor("output", spec, max_batch_size > 0) for spec in outputs),
            f"instance_group {{ {placement} }}\n",
        ]
    )


def _shapes(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _graph_interface(graph: Path, examples: Sequence[Example]) -> tuple[set[str], list[TensorSpec]]:
    """The names of the inputs, and the outputs with "" for a dynamic dim that has no name."""
    declared = onnx.load(graph, load_external_data=False).graph
    outputs = []
    for value in declared.output:
        tensor = value.type.tensor_type
        shape = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim]
        if examples and not tensor.HasField("shape"):
            shape = [""] * len(examples[0][1][value.name])
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        outputs.append(TensorSpec(value.name, dtype.name, tuple(shape)))
    return {value.name for value in declared.input}, outputs


def _max_batch_size(
    signature: Signature, inputs: list[TensorSpec], outputs: list[TensorSpec], examples: Sequence[Example]
) -> int:
    """Zero, for no batching, unless Triton may join requests along axis 0 into any size up to the maximum."""
    batch = inputs[0].shape[0] if inputs and inputs[0].shape else None
    if not isinstance(batch, str) or is_sum(batch):
        return 0
    if any(spec.shape[:1] != (batch,) for spec in inputs) or any(
        batch in dims_in(spec.shape[1:]) for spec in (*inputs, *outputs)
    ):
        return 0
    sizes = [given[inputs[0].name][0] for given, _ in examples]
    for spec in outputs:
        # A graph often calls an output's batch axis something else; the examples then show what it is.
        follows = [list(returned[spec.name][:1]) for _, returned in examples] == [[size] for size in sizes]
        if not (follows and (spec.shape[:1] == (batch,) or len(set(sizes)) > 1)):
            return 0
    reach = 0
    for bounds in sorted((profile[batch] for profile in signature.profiles), key=lambda bounds: bounds.min):
        if bounds.min > reach + 1:
            return 0
        reach = max(reach, bounds.max)
    return reach


def _tensor(role: str, spec: TensorSpec, batched: bool) -> str:
    if spec.dtype not in _TYPES:
        raise FleetError(
            f"Triton has no type for the {role} {spec.name}, which is {spec.dtype}", "Cast it in the model."
        )
    dims = [-1 if isinstance(dim, str) else dim for dim in spec.shape[1 if batched else 0 :]]
    # Empty dims are illegal, and so is an empty reshape in a model that does not batch.
    reshape = "  reshape { shape: [ ] }\n" if batched and not dims else ""
    return (
        f"{role} {{\n  name: {_quoted(spec.name)}\n  data_type: TYPE_{_TYPES[spec.dtype]}\n"
        f"  dims: [ {', '.join(map(str, dims or [1]))} ]\n{reshape}}}\n"
    )


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), False)}"'
