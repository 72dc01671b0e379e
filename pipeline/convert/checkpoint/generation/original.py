"""The truth about a model that generates: one pass over a whole text, with no cache and no wrapper."""

import inspect
from typing import Any

import numpy as np
import torch

from pipeline.convert.checkpoint.module.user_errors import located
from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError


def last_logits(model: Any, tokens: np.ndarray, source: Arrays, count: int) -> np.ndarray:
    """After each of the last `count` tokens of one unpadded text. `source` is one sample for an encoder."""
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
