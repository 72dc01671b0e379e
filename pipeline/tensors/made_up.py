"""Seeded random inputs, for tracing a model and for checking one that comes with no data."""

import zlib
from collections.abc import Mapping

import numpy as np

from pipeline.tensors.batches import Arrays
from pipeline.tensors.signature import Signature, TensorSpec


def made_up_inputs(signature: Signature, sizes: Mapping[str, int], seed: int = 0) -> Arrays:
    """An array for each input, within its `value_range`.

    Without a range, floats are standard normal and integers are 0 or 1, which any lookup table can take.
    """
    return {spec.name: made_up_array(spec, spec.shape_with(sizes), seed) for spec in signature.inputs}


def made_up_array(spec: TensorSpec, shape: tuple[int, ...], seed: int) -> np.ndarray:
    # Seeded by name, so that adding or reordering inputs leaves the others' values alone.
    generator = np.random.default_rng([seed, zlib.crc32(spec.name.encode())])
    dtype = np.dtype(spec.dtype)
    if dtype.kind in "biu":
        low, high = spec.value_range or (0, 1)
        values: np.ndarray = generator.integers(int(low), int(high), size=shape, endpoint=True)
    elif spec.value_range:
        values = generator.uniform(*spec.value_range, size=shape)
    else:
        values = generator.standard_normal(shape, dtype=np.float32)
    return np.asarray(values, dtype=dtype)
