"""Which kind of label a set has, by its metric and by what its labels look like."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.conversion.data.labels.meaning.regions import are_boxes
from pipeline.conversion.data.labels.meaning.values import listed, number_in, says_no_value, unpacked
from pipeline.conversion.data.records import Noted
from pipeline.core.labels import LabelKind

_BY_METRIC: dict[str | None, LabelKind] = {
    "rmse": "numbers",
    "spearman": "numbers",
    "mean_iou": "masks",
    "map": "boxes",
    "wer": "transcripts",
}
_LOOKED_AT = 1000


def kind_of(labels: Iterable[Noted], metric: str | None, *, writes: bool, hears: bool) -> LabelKind:
    """`metric` is None for a user's own. The model `writes` texts, or `hears` recordings."""
    if metric in _BY_METRIC:
        return _BY_METRIC[metric]
    labels = iter(labels)
    first = next(labels)
    if isinstance(first.label, Path | bytes | np.ndarray) and metric != "token_f1":
        return (
            "masks" if metric or not isinstance(first.label, np.ndarray) or first.raw is not None else "other"
        )
    some = [first, *islice(labels, _LOOKED_AT)]
    values = [unpacked(noted.label) for noted in some]
    if metric == "token_f1":
        is_pair = first.raw is not None and not isinstance(first.raw, str)
        are_ends = first.raw is None and all(np.shape(value)[-1:] in ((2,), (0,)) for value in values)
        return "spans" if is_pair or are_ends or any(map(_is_answer, values)) else "tags"
    are_numbers = all(isinstance(item, int | float) for value in values for item in listed(value))
    if (metric or first.raw is not None or not are_numbers) and _are_tags(some, values):
        return "tags"
    if metric:
        return "multi_label" if any(isinstance(value, list) for value in values) else "classes"
    return _for_own_metric(values, has_text=first.raw is not None, writes=writes, hears=hears)


def _for_own_metric(values: list[Any], *, has_text: bool, writes: bool, hears: bool) -> LabelKind:
    """Its labels are changed only where they would not fit the model's outputs otherwise."""
    if any(map(are_boxes, values)):
        return "boxes"
    if has_text and any(map(_is_answer, values)):
        return "spans"
    if any(isinstance(value, list | Mapping) for value in values):
        return "other"
    if writes or (hears and any(" " in str(value).strip() for value in values)):
        return "transcripts"
    numbers = [number_in(value) for value in values if not says_no_value(value)]
    is_quantity = None not in numbers and any(n is not None and (n < 0 or n % 1) for n in numbers)
    return "numbers" if is_quantity else "classes"


def _is_answer(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and "text" in first


def _are_tags(some: list[Noted], values: list[Any]) -> bool:
    """Lists that are as long as their texts. Beside token ids, lists in which a class recurs."""
    values = list(map(listed, values))
    if all(len(value) <= 1 for value in values):
        return False
    if some[0].raw is None:
        are_flags = len(set(map(len, values))) == 1 and all(number_in(v) in (0, 1) for v in chain(*values))
        return not are_flags and any(len(set(map(str, value))) < len(value) for value in values)
    fitting = sum(
        isinstance(n.raw, str) and len(n.raw.split()) == len(v) for n, v in zip(some, values, strict=True)
    )
    return fitting > 0.9 * len(values)
