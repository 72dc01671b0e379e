"""transformers' mixtures of experts as two plain products, whose shapes do not depend on the routing.

The library's own forms loop over the chosen experts, need a grouped product that ONNX lacks, or copy an
expert's weights for each token. Here every expert sees every token, and those not chosen count for nothing.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pipeline.conversion.checkpoint.module import private_api


@contextmanager
def dense_experts() -> Iterator[None]:
    library = sys.modules.get("transformers.integrations.moe")  # any model that has experts imported it
    if library is None:
        yield
        return
    forms = library.ALL_EXPERTS_FUNCTIONS
    names = {*forms, "eager"}
    forms.update(dict.fromkeys(names, _forward))
    try:
        yield
    finally:
        for name in names:
            del forms[name]  # which uncovers the library's own


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if getattr(experts, "has_post_expert_norm", False):  # the experts' sum is then not one product
        library = sys.modules["transformers.integrations.moe"]
        return library.batched_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    has_gate = getattr(experts, "has_gate", True)
    first = "gate_up_proj" if has_gate else "up_proj"
    up, down = getattr(experts, first), experts.down_proj
    if not experts.is_transposed:
        up, down = up.transpose(1, 2), down.transpose(1, 2)
    count, width, inner = up.shape

    projected = hidden_states @ up.transpose(0, 1).reshape(width, count * inner)
    if experts.has_bias:
        projected = projected + getattr(experts, f"{first}_bias").flatten()
    projected = projected.reshape(-1, inner)
    active = private_api.apply_gate(experts, projected) if has_gate else experts.act_fn(projected)
    active = active.reshape(-1, count, down.shape[1])

    is_chosen = top_k_index[:, :, None] == torch.arange(count)
    shares = torch.where(is_chosen, top_k_weights[:, :, None], 0).sum(1).to(active.dtype)
    # An expert may overflow on a token that was never meant for it, and infinity times 0 is not 0.
    weighted = torch.where(shares[:, :, None] != 0, active, 0) * shares[:, :, None]
    result = weighted.flatten(1) @ down.flatten(0, 1)
    return result + shares @ experts.down_proj_bias if experts.has_bias else result
