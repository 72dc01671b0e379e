"""A release's `config.pbtxt` for Triton."""

from google.protobuf.text_encoding import CEscape

from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError
from pipeline.core.signature import TensorSpec, dims_in
from pipeline.operations.triton.batching import max_batch_size
from pipeline.operations.triton.interface import interface_of
from pipeline.runtime.checkout import Checkout

_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def config_of(release: Checkout, graph: str, name: str) -> str:
    traits, signature = TRAITS[release.manifest.backend], release.manifest.graphs[graph].signature
    cases = release.golden_cases(graph)
    interface = interface_of(release, graph, cases)
    largest = max_batch_size(release, graph, interface, cases)
    if traits.gpu != "none":
        # A plan without a dynamic input is built with no profiles of ours.
        has_several = signature.profiles[1:] and any(dims_in(spec.shape) for spec in interface.inputs)
        profiles = ", ".join(f'"{index}"' for index in range(len(signature.profiles)))
        placement = f"kind: KIND_GPU profile: [ {profiles} ]" if has_several else "kind: KIND_GPU"
    else:
        placement = "kind: KIND_CPU"  # where it was validated
    return "".join(
        [
            f"name: {_quoted(name)}\n",
            f'platform: "{traits.triton_platform}"\n',
            f"max_batch_size: {largest}\n",
            *(_tensor("input", spec, largest > 0) for spec in interface.inputs),
            *(_tensor("output", spec, largest > 0) for spec in interface.outputs),
            f"instance_group {{ {placement} }}\n",
        ]
    )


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
