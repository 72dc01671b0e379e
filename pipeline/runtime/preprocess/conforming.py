"""Checking a sample's arrays against the model's inputs: names, dtypes, values and shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import SampleError
from pipeline.core.signature import Signature, TensorSpec, size_of
from pipeline.core.wording import plural
from pipeline.runtime.preprocess.layout import Layout, Sample, shown_inputs, shown_shape

T = TypeVar("T")
Warnings = dict[str, None]  # a set that keeps its order


def by_input(found: Mapping[str, T], signature: Signature, warnings: Warnings) -> dict[str, T]:
    """What is named after an input. The arrays that `np.savez` numbered are taken in order."""
    names = [spec.name for spec in signature.inputs]
    if list(found) == [f"arr_{position}" for position in range(len(names))]:
        return dict(zip(names, found.values(), strict=True))
    if missing := [name for name in names if name not in found]:
        raise SampleError(
            f"the data has {some(list(found)) or 'nothing'}, and the model takes {shown_inputs(signature)}",
            f"Give it {', '.join(missing)}, under exactly that name.",
        )
    if unused := [name for name in found if name not in names]:
        warnings[f"The data's {some(unused)} went unused: the model has no such input."] = None
    return {name: found[name] for name in names}


def in_order(values: Sequence[T], signature: Signature) -> dict[str, T]:
    if len(values) != len(signature.inputs):
        raise SampleError(
            f"it has {plural(len(values), 'unnamed value')}, and the model takes {shown_inputs(signature)}",
            "Give one array for each input, by name or in that order, and no labels.",
        )
    return {spec.name: value for spec, value in zip(signature.inputs, values, strict=True)}


def some(names: Sequence[str]) -> str:
    return ", ".join(str(name)[:60] for name in names[:10]) + (", ..." if len(names) > 10 else "")


def as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # A torch tensor, without importing torch.
        tensor = value.detach().cpu()
        return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        remedy = "Make each value a rectangular array."
        raise SampleError("its lists are of unequal lengths", remedy) from None
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def cast(array: np.ndarray, spec: TensorSpec, warnings: Warnings) -> np.ndarray:
    """No value may change, except by the rounding of a wider float to the model's."""
    if array.dtype.kind not in "biuf":
        held = {"S": "bytes", "U": "text", "O": "empty values or objects"}.get(array.dtype.kind, array.dtype)
        raise SampleError(
            f"{spec.name} holds {held}, and the model takes {spec.dtype}",
            "Give numbers, or add preprocess: to the model for raw text, images or audio.",
        )
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        position = tuple(map(int, np.argwhere(~finite)[0]))
        value = "NaN" if np.isnan(array[position]) else "an infinity"
        raise SampleError(
            f"{spec.name} holds {value}" + (f" at {shown_shape(position)}" if position else ""),
            "Remove or repair that sample: one such value would ruin calibration and validation.",
        )
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype)
        changed = (result != array) | (result.astype(array.dtype) != array)
    if array.dtype.kind == result.dtype.kind == "f" and changed.any():
        warnings[f"The data's {spec.name} was rounded from {array.dtype.name} to {spec.dtype}."] = None
        changed = ~np.isfinite(result)
    if changed.any():
        raise SampleError(
            f"{spec.name} is {array.dtype.name} and holds {array[changed].flat[0]}, "
            f"which the model's {spec.dtype} cannot",
            "Convert the data, or correct the input's dtype.",
        )
    return result


def samples_in(arrays: Arrays, layout: Layout) -> Iterator[Sample]:
    """The arrays may be one sample with or without its batch axis, a batch of them, or a whole call."""
    specs = layout.signature.inputs
    axes = {spec.name: axis for spec in specs if (axis := layout.batch_axis(spec)) is not None}
    full = dict(arrays)
    for spec in specs:
        array = arrays[spec.name]
        if spec.name in axes and array.ndim == len(spec.shape) - 1:
            full[spec.name] = np.expand_dims(array, axes[spec.name])
        elif array.size == 1 and all(dim == 1 or dim == layout.batch_dim for dim in spec.shape):
            full[spec.name] = array.reshape([1] * len(spec.shape))
        elif array.ndim != len(spec.shape):
            raise wrong_shape(spec, array.shape)
    counts = {full[name].shape[axis] for name, axis in axes.items()}
    if len(counts) > 1:
        found = ", ".join(f"{name} {shown_shape(arrays[name].shape)}" for name in axes)
        raise SampleError(
            f"its inputs differ in batch size: {found}", "Give each the same number of samples."
        )
    count = counts.pop() if counts else 1
    all_batched = all(spec.name in axes or not spec.shape for spec in specs)
    if count == 1 or (isinstance(layout.batch_dim, str) and all_batched):
        for row in range(count):
            one = {name: np.take(full[name], [row], axis) for name, axis in axes.items()}
            yield _checked(Sample(full | one), layout, arrays)
    else:
        yield _checked(Sample(full, stackable=False), layout, arrays)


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


def wrong_shape(spec: TensorSpec, shape: Sequence[int]) -> SampleError:
    remedy = "Reshape the data, or correct the input's shape."
    if len(shape) > 2 and tuple(spec.shape[-3:]) == (shape[-1], *shape[-3:-1]):
        remedy = "Move the channels before the height and width."
    return SampleError(
        f"{spec.name} has shape {shown_shape(shape)}, and the model takes {shown_shape(spec.shape)}", remedy
    )


def _checked(sample: Sample, layout: Layout, given: Arrays) -> Sample:
    sizes = layout.sizes(sample)
    for spec, dim, size in layout.axes(sample):
        if isinstance(dim, int) and size != dim:
            raise wrong_shape(spec, given[spec.name].shape)
        if isinstance(dim, str) and size != size_of(dim, sizes):
            raise SampleError(
                f"{dim} is {size} in {spec.name} and {size_of(dim, sizes)} elsewhere",
                "Make them equal, or give the axes different names.",
            )
    profile, nearest = layout.placed(sizes)
    for dim, size in sizes.items():
        if nearest[dim] != size:
            raise SampleError(
                f"{dim} is {size}, and the model's dims allow {profile[dim].min} to {profile[dim].max}",
                "Widen dims: in the zoo, or cut or pad the data.",
            )
    return sample
