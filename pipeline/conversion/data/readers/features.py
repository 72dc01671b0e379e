"""Which columns of a table of numbers make each of the model's inputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.conversion.data.readers.reading import Reading
from pipeline.conversion.data.records import SampleError
from pipeline.core.signature import TensorSpec
from pipeline.core.wording import plural
from pipeline.runtime.preprocess.conforming import some
from pipeline.runtime.preprocess.layout import shown_inputs

_NO_FEATURE = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|id|index|idx|row(_?(id|number))?|labels?|targets?", re.IGNORECASE
)
# These are left out only if the rest then fits: y may be a coordinate, and an id may be looked up.
_SELDOM_A_FEATURE = re.compile(r"y|class|outcome|.*[_ ](id|label|target)|(?-i:.*[a-z]I[dD])", re.IGNORECASE)


def feature_columns(names: Sequence[str], numeric: Sequence[str], reading: Reading) -> dict[str, list[str]]:
    """The columns of each input. `numeric` are those of `names` that hold numbers."""
    specs = reading.layout.signature.inputs
    if reading.columns:
        return _divided(named_columns(names, reading), reading)
    columns = {spec.name: _named_after(spec, numeric) for spec in specs}
    if not all(columns.values()):
        if len(specs) > 1:
            raise _unclear(numeric, reading)
        columns = {specs[0].name: _without_ids_and_labels(numeric, specs[0], reading)}
    taken = {name for own in columns.values() for name in own}
    if unused := [name.strip() or "unnamed column" for name in names if name not in taken]:
        reading.warnings[f"The data's {some(unused)} went unused. To choose columns, set data.columns."] = (
            None
        )
    return columns


def named_columns(names: Sequence[str], reading: Reading) -> list[str]:
    """The zoo's `columns`, where `first..last` stands for those two and all between them."""
    columns: list[str] = []
    for column in reading.columns:
        ends = (column,) if column in names else tuple(column.split("..", 1))
        found = [names.index(name) for name in replace(reading, columns=ends).chosen(names)]
        if found[0] > found[-1]:
            raise SampleError(f"its column {ends[0]} comes after {ends[-1]}", "Swap them in data.columns.")
        columns += names[found[0] : found[-1] + 1]
    return columns


def unflattened(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Tables often hold a tensor as one flat list."""
    is_flat = array.ndim == 1 and array.size == _width(spec)
    return array.reshape([int(size) for size in spec.shape[1:]]) if is_flat else array


def _width(spec: TensorSpec) -> int | None:
    """The numbers in one sample, unless that varies."""
    sizes = [dim for dim in spec.shape[1:] if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(spec.shape[1:]) else None


def _divided(columns: list[str], reading: Reading) -> dict[str, list[str]]:
    """In the order of the inputs, each taking as many as it has numbers."""
    specs = reading.layout.signature.inputs
    widths = [_width(spec) or (len(columns) if len(specs) == 1 else 1) for spec in specs]
    if sum(widths) != len(columns):
        raise SampleError(
            f"data.columns names {plural(len(columns), 'column')}, "
            f"and the model takes {shown_inputs(reading.layout.signature)}",
            f"Name {sum(widths)}, in the order of the inputs.",
        )
    rest = iter(columns)
    return {spec.name: [next(rest) for _ in range(width)] for spec, width in zip(specs, widths, strict=True)}


def _named_after(spec: TensorSpec, numeric: Sequence[str]) -> list[str]:
    """`age` for the input age, or `x0`, `x1` and so on for x."""
    own = [name for name in numeric if re.fullmatch(rf"{re.escape(spec.name)}([._]?\d+)?", name.strip())]
    own = [spec.name] if spec.name in own else own
    return own if _width(spec) in (None, len(own)) else []


def _without_ids_and_labels(numeric: Sequence[str], spec: TensorSpec, reading: Reading) -> list[str]:
    likely = [name for name in numeric if not _NO_FEATURE.fullmatch(name.strip())]
    sure = [name for name in likely if not _SELDOM_A_FEATURE.fullmatch(name.strip())]
    for columns in (likely, sure):
        if columns and len(columns) == (_width(spec) or len(sure)):
            return columns
    raise _unclear(numeric, reading)


def _unclear(numeric: Sequence[str], reading: Reading) -> SampleError:
    shown = [name.strip() or "one without a name" for name in numeric]
    listed = ", ".join(shown if len(shown) <= 8 else [*shown[:4], "...", *shown[-3:]])
    return SampleError(
        f"it is not clear which columns are the features: it has {plural(len(numeric), 'column')} of numbers"
        f"{f' ({listed})' if listed else ''}, and the model takes {shown_inputs(reading.layout.signature)}",
        "Name them in order, as in `data: {columns: [age, f0..f30]}`, where `..` takes all columns between "
        "two. Without a header, columns are numbered from 0. For text, add `preprocess: {tokenizer: ...}`.",
    )
