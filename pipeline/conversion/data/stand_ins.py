"""Made-up inputs in place of data: of the kind and scale that the model's preprocessing describes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.conversion.data.batches.batching import stretched
from pipeline.conversion.data.records import SampleError
from pipeline.core.batches import Arrays
from pipeline.core.made_up import is_known, made_up_inputs, with_end_tokens
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.preprocessing import Preprocessor


@dataclass(frozen=True)
class StandIns:
    """A stated range wins over the preprocessing's description."""

    layout: Layout
    preprocessor: Preprocessor | None
    end_token: int | None
    counts_end_tokens: bool = False

    @cached_property
    def described(self) -> list[str]:
        """The inputs that the preprocessing makes up."""
        specs = self.layout.signature.inputs
        unstated = [spec for spec in specs if not spec.value_range and self.layout.batch_axis(spec) == 0]
        if not unstated:
            return []
        row = self._row(self.layout.signature.sizes("opt"), np.random.default_rng(0))
        return [spec.name for spec in unstated if spec.name in row and row[spec.name].ndim == len(spec.shape)]

    @property
    def undescribed(self) -> list[str]:
        """The inputs whose real values may be nothing like the made-up ones."""
        specs = self.layout.signature.inputs
        return [spec.name for spec in specs if not is_known(spec) and spec.name not in self.described]

    def batch(self, sizes: Mapping[str, int], seed: int) -> Arrays:
        arrays = made_up_inputs(self.layout.signature, sizes, seed)
        generator = np.random.default_rng(seed)
        for position in range(self.layout.batch_size(sizes) if self.described else 0):
            row = self._row(sizes, generator)
            for name in self.described:
                arrays[name][position] = stretched(row[name][0], arrays[name].shape[1:])
        if self.end_token is not None:  # without it, CLIP would answer from the first token alone
            arrays["input_ids"][:, -1] = self.end_token
        return self.acceptable(arrays)

    def acceptable(self, arrays: Arrays) -> Arrays:
        """Making up, cutting or repeating a text changes the number of its end tokens."""
        if self.end_token is None or not self.counts_end_tokens:
            return arrays
        return with_end_tokens(arrays, self.end_token)

    def _row(self, sizes: Mapping[str, int], generator: np.random.Generator) -> Arrays:
        try:
            return self.preprocessor.made_up(sizes, generator) if self.preprocessor else {}
        except SampleError:  # It does not fit these inputs, and so says nothing of them.
            return {}
