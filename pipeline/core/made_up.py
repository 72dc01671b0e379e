"""Seeded random inputs, for tracing a model and for checking one that comes with no data."""

import zlib
from collections.abc import Mapping

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.signature import Signature, TensorSpec


def made_up_inputs(signature: Signature, sizes: Mapping[str, int], seed: int = 0) -> Arrays:
    """An array for each input, within its `value_range`.

    Without a range, floats are standard normal and integers are 0 or 1, which any lookup table can take.
    Bytes in the shape of images are pixels.
    """
    return {spec.name: made_up_array(spec, spec.shape_with(sizes), seed) for spec in signature.inputs}


def with_end_tokens(arrays: Arrays, end_token: int) -> Arrays:
    """Unless all rows of `input_ids` have equally many end tokens, each gets one, where its text ends."""
    ids = arrays["input_ids"]
    counts = (ids == end_token).sum(-1)
    if counts.min() == counts.max() > 0:
        return arrays
    ids = np.where(ids == end_token, abs(end_token - 1), ids)
    ends = (arrays.get("attention_mask", np.ones_like(ids)) * np.arange(ids.shape[-1])).argmax(-1)
    ids[np.arange(len(ids)), ends] = end_token
    return {**arrays, "input_ids": ids}


def is_known(spec: TensorSpec) -> bool:
    """Whether the made-up values span the real ones."""
    is_mask = spec.dtype == "bool" or (
        np.dtype(spec.dtype).kind in "iu" and "mask" in spec.name.lower().split("_")
    )
    return bool(spec.value_range) or is_mask or _holds_pixels(spec)


def _holds_pixels(spec: TensorSpec) -> bool:
    return spec.dtype == "uint8" and len(spec.shape) >= 4


def made_up_array(spec: TensorSpec, shape: tuple[int, ...], seed: int) -> np.ndarray:
    # Seeded by name, so that adding or reordering inputs leaves the others' values alone.
    generator = np.random.default_rng([seed, zlib.crc32(spec.name.encode())])
    dtype = np.dtype(spec.dtype)
    if dtype.kind in "biu":
        low, high = spec.value_range or (0, 255 if _holds_pixels(spec) else 1)
        values: np.ndarray = generator.integers(int(low), int(high), size=shape, endpoint=True)
    elif spec.value_range:
        values = generator.uniform(*spec.value_range, size=shape)
    else:
        values = generator.standard_normal(shape, dtype=np.float32)
    return np.asarray(values, dtype=dtype)
