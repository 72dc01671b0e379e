"""Seeded random inputs that follow an outline of the real ones."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Literal, get_args

import numpy as np

from pipeline.conversion.release.golden.made_up_cases import MakeInputs
from pipeline.conversion.release.golden.outlines import Columns, Mask, Outline
from pipeline.core.batches import Arrays
from pipeline.core.made_up import made_up_array
from pipeline.core.signature import TensorSpec
from pipeline.runtime.preprocess.layout import Layout

# `calm` keeps near the centre, `wide` swings through zero to twice the size, and `plain` ignores the outline.
Style = Literal["alike", "calm", "wide", "plain"]


def lookalikes(layout: Layout, outlines: Mapping[str, Outline]) -> Iterator[MakeInputs]:
    """The ways to make up inputs that differ for this model, the closest to the real data first."""
    specs = layout.signature.inputs

    def make(floats: Style, integers: Style, sizes: Mapping[str, int], seed: int) -> Arrays:
        return {s.name: array(s, integers if _is_whole(s) else floats, sizes, seed) for s in specs}

    def array(spec: TensorSpec, style: Style, sizes: Mapping[str, int], seed: int) -> np.ndarray:
        shape, outline = spec.shape_with(sizes), outlines[spec.name]
        random = np.random.default_rng([seed, zlib.crc32(spec.name.encode())])
        if isinstance(outline, Mask):
            return _mask(outline, shape, random).astype(spec.dtype)
        if style == "plain":
            return made_up_array(spec, shape, seed)
        values = _values(outline, shape, layout.batch_axis(spec), style, _is_whole(spec), random)
        return np.asarray(values.clip(*spec.value_range) if spec.value_range else values, spec.dtype)

    kinds = {_is_whole(spec) for spec in specs if isinstance(outlines[spec.name], Columns)}
    floats: tuple[Style, ...] = get_args(Style) if False in kinds else ("alike",)
    integers: tuple[Style, ...] = ("alike", "plain") if True in kinds else ("alike",)
    return (partial(make, *styles) for styles in itertools.product(floats, integers))


def _is_whole(spec: TensorSpec) -> bool:
    return np.dtype(spec.dtype).kind in "biu"


def _mask(mask: Mask, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    lengths = random.integers((shape[-1] + 1) // 2, shape[-1], (*shape[:-1], 1), endpoint=True)
    rows = np.where(np.arange(shape[-1]) < lengths, mask.kept, mask.padding)
    return rows[..., ::-1] if mask.pads_left else rows


def _values(
    columns: Columns,
    shape: tuple[int, ...],
    batch_axis: int | None,
    style: Style,
    is_whole: bool,
    random: np.random.Generator,
) -> np.ndarray:
    centre, spread, low, high = map(np.array, (columns.centre, columns.spread, columns.low, columns.high))
    factors = np.reshape(columns.factors, (-1, len(centre)))
    axes = [axis for axis in range(len(shape)) if axis != columns.axis]
    rows, is_place = [shape[axis] for axis in axes], [axis != batch_axis for axis in axes]
    own, shared = (_noise(rows, is_place, count, random) for count in (len(centre), len(factors)))
    if style == "wide":
        values = own * np.maximum(np.abs(low), np.abs(high))
    else:
        # Bounded, since clipping one column would undo what the columns have in common.
        away = own * spread + 1.5 * np.tanh(shared) @ factors
        values = centre + (away / 4 if style == "calm" else away)
        values = np.rint(values).clip(np.ceil(low), np.floor(high)) if is_whole else values.clip(low, high)
    return values.reshape(shape) if columns.axis is None else np.moveaxis(values, -1, columns.axis)


def _noise(rows: list[int], is_place: list[bool], width: int, random: np.random.Generator) -> np.ndarray:
    """Standard normal, in patches of every size, since white noise averages out to one answer."""
    longest = max(itertools.compress(rows, is_place), default=1)
    total, octaves = np.zeros((*rows, width), np.float32), (longest - 1).bit_length() + 1
    for octave in range(octaves):
        patches = [np.arange(size) >> octave * place for size, place in zip(rows, is_place, strict=True)]
        values = random.standard_normal((*(each[-1] + 1 for each in patches), width), np.float32)
        for axis, each in reversed(list(enumerate(patches))):  # many times faster than one fancy index
            values = values.take(each, axis) if values.shape[axis] < len(each) else values
        total += values
    return total / np.sqrt(octaves)
