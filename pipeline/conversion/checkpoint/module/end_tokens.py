"""transformers' classifiers with an encoder and a decoder, which answer from a text's last end token."""

import inspect
from typing import Any


def end_token_read_by(cls: Any, config: Any) -> int | None:
    """None for any other model. They share no base class, but each picks its rows with an `eos_mask`."""
    if not (cls.__module__.startswith("transformers.") and cls.__name__.endswith("SequenceClassification")):
        return None
    token = getattr(config, "eos_token_id", None)
    reads_it = "eos_mask" in inspect.unwrap(cls.forward).__code__.co_varnames
    return token if reads_it and isinstance(token, int) else None
