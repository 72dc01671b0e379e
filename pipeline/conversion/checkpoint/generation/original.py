"""A model that generates as PyTorch runs it: through a cache, or in one pass over a whole text."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pipeline.conversion.checkpoint.generation.encoder_decoder_calls import call_of
from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.user_errors import located
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.batches import Arrays, Run
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature


def runs_of(source: Source, signatures: Mapping[str, Signature]) -> dict[str, Run]:
    """Each graph as PyTorch runs it, with a cache. They share one copy of the weights."""
    first, *others = signatures
    network = load_network(replace(source, graph=first), signatures[first])
    runs: dict[str, Run] = {first: network.run}
    for graph in others:
        inputs = [spec.name for spec in signatures[graph].inputs]
        runs[graph] = Network(network.model, inputs, call=call_of(graph)).run
    return runs


def last_logits(model: Any, tokens: np.ndarray, source: Arrays, count: int) -> np.ndarray:
    """The truth, with no cache or wrapper, for one unpadded text. `source` is one sample for an encoder."""
    inputs: dict[str, Any] = {name: torch.tensor(array) for name, array in source.items()}
    inputs["decoder_input_ids" if source else "input_ids"] = torch.tensor(tokens[None])
    if not source:  # without a mask, some models take the pad token for padding
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = count
    try:
        with torch.no_grad():
            return model(**inputs, use_cache=False).logits[0, -count:].numpy()
    except Exception as error:
        raise ModelError(
            f"The model fails in PyTorch on a text of {len(tokens)} tokens: {located(error)}",
            "Check `dims` against what it takes.",
        ) from error
