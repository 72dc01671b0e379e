"""Telling a decoder that generates from any other graph, by its inputs."""

from typing import NamedTuple

import onnx_ir as ir

from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.queries import name_of
from pipeline.runtime.runners.protocol import PAST


class DecoderInputs(NamedTuple):
    tokens: ir.Value  # [batch, new]
    mask: ir.Value  # [batch, past + new]
    pasts: list[ir.Value]  # [batch, heads, past, width]


def decoder_inputs(model: ir.Model) -> DecoderInputs | None:
    """The dims' names count too: a user's own ONNX file may have these inputs, and other rules for them."""
    named = {name_of(value): value for value in model.graph.inputs}
    tokens, mask = named.get("input_ids"), named.get("attention_mask")
    pasts = [value for name, value in named.items() if name.startswith(PAST)]
    if tokens is None or mask is None or (dims_of(tokens) or [])[1:] != ["new"]:
        return None
    is_cached = {tuple((dims_of(past) or [])[2:3]) for past in pasts} == {("past",)}
    return DecoderInputs(tokens, mask, pasts) if is_cached else None
