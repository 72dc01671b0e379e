"""The cache for a runner that keeps none itself."""

from collections.abc import Callable

import numpy as np

from pipeline.runtime.runners.protocol import LOGITS, Arrays, past_of


class ArrayCache:
    """The plain way: what one call returns is passed to the next."""

    def __init__(self) -> None:
        self._kept: Arrays = {}

    def extend(self, runner: Callable[[Arrays], Arrays], inputs: Arrays, *, last_only: bool) -> np.ndarray:
        outputs = runner(inputs | self._kept)
        self._kept |= {past: array for name, array in outputs.items() if (past := past_of(name))}
        return outputs[LOGITS][:, -1:] if last_only else outputs[LOGITS]

    def close(self) -> None:
        self._kept = {}
