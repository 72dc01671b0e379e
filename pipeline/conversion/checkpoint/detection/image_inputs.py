"""What a transformers detector takes: images at the sizes that its processor gives, and their mask."""

import inspect
from typing import Any

import numpy as np

from pipeline.conversion.checkpoint.description import BATCH
from pipeline.core.signature import DimRange, TensorSpec

# A usual photo, and then a square and the longest shapes that the default range holds.
_PICTURES = (480, 640), (480, 480), (240, 960), (960, 240)


def is_detector(cls: Any) -> bool:
    """Of images alone. One that also takes a text finds whatever that names, and has no labels of its own."""
    return cls.__name__.endswith("ForObjectDetection") and "input_ids" not in _parameters(cls)


def detector_inputs(cls: Any, processor: Any) -> tuple[tuple[TensorSpec, ...], dict[str, DimRange]]:
    """The inputs, and the default range of each side that varies."""
    products = [processor(np.zeros((*size, 3), np.uint8), return_tensors="np") for size in _PICTURES]
    channels, heights, widths = zip(*(each["pixel_values"].shape[-3:] for each in products), strict=True)
    sides = {"height": heights, "width": widths}
    dims = {name: DimRange(min(s), s[0], max(s)) for name, s in sides.items() if min(s) < max(s)}
    shape = [name if name in dims else sizes[0] for name, sizes in sides.items()]
    inputs = [TensorSpec("pixel_values", "float32", (BATCH, channels[0], *shape))]
    masks = [each["pixel_mask"] for each in products if "pixel_mask" in each]
    if masks and "pixel_mask" in _parameters(cls) and (dims or not all(mask.all() for mask in masks)):
        inputs.append(TensorSpec("pixel_mask", "int64", (BATCH, *shape), (1, 1)))
    return tuple(inputs), dims


def _parameters(cls: Any) -> list[str]:
    return list(inspect.signature(cls.forward).parameters)
