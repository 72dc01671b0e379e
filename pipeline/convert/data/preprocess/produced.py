"""Matching what preprocessing produces with what the model takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.convert.data.conforming import as_array, wrong_shape
from pipeline.convert.data.layout import Layout, shown_inputs
from pipeline.convert.data.records import SampleError
from pipeline.core.batches import Arrays


def for_inputs(produced: Mapping[str, Any], layout: Layout, stretches: bool = False) -> Arrays:
    """By name, but for the first input, which takes the first product whatever it is called.

    With `stretches`, the last axis may differ from a fixed size, as it will be cut or padded.
    """
    arrays = {}
    for position, spec in enumerate(layout.signature.inputs):
        if spec.name not in produced and position:
            raise SampleError(
                f"preprocessing gives {', '.join(produced)}, "
                f"and the model takes {shown_inputs(layout.signature)}",
                "Rename the inputs, or give the data as arrays or through a factory.",
            )
        array = as_array(produced.get(spec.name, next(iter(produced.values()))))
        if len(spec.shape) == array.ndim + 1 and spec.shape[1] == 1:
            array = np.expand_dims(array, 1)  # One channel.
        fixed = list(zip(spec.shape, array.shape, strict=False))[1 : -1 if stretches else None]
        if (
            array.ndim != len(spec.shape)
            or layout.batch_axis(spec) != 0
            or any(isinstance(dim, int) and dim != size for dim, size in fixed)
        ):
            cause = wrong_shape(spec, array.shape).cause
            raise SampleError(f"after preprocessing, {cause}", "Make inputs: and preprocess: agree.")
        arrays[spec.name] = array
    return arrays
