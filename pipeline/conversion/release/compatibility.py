"""What would break, for the callers of one release, if they were given another. Callers go by names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.core.signature import (
    Axis,
    OutputSpec,
    Profile,
    Signature,
    TensorSpec,
    dims_in,
    is_sum,
    range_of,
    same_sum,
    sum_of,
    terms_of,
)
from pipeline.core.tasks import Generating
from pipeline.runtime.manifest import GraphRecord, Manifest

Box = Mapping[str, tuple[int, int]]  # the least and the greatest size of each dim


def call_breaks(old: Manifest, new: Manifest) -> list[str]:
    """Empty if `new` answers every call that `old` does."""
    if old.graphs.keys() != new.graphs.keys():
        return [f"its graphs were {', '.join(old.graphs)} and are {', '.join(new.graphs)}"]
    if (generated := isinstance(old.task, Generating)) != isinstance(new.task, Generating):
        return ["it generated, and is now one pass" if generated else "it was one pass, and now generates"]
    found = []
    for name, was in old.graphs.items():
        now = new.graphs[name]
        found += input_breaks(was.signature, now.signature)
        if was.signature.outputs and now.signature.outputs:
            found += output_breaks(was.signature, now.signature)
        else:
            found += output_breaks(_with_measured_outputs(was), _with_measured_outputs(now))
    return list(dict.fromkeys(found))


def _with_measured_outputs(graph: GraphRecord) -> Signature:
    """An older manifest names its outputs only in their figures."""
    return replace(graph.signature, outputs=tuple(map(OutputSpec, graph.metrics.outputs)))


def input_breaks(old: Signature, new: Signature) -> list[str]:
    """Empty if `new` takes whatever `old` does."""
    before, after = ({spec.name: spec for spec in side.inputs} for side in (old, new))
    breaks = [f"input {name} is gone" for name in before if name not in after]
    breaks += [f"input {name} is new" for name in after if name not in before]
    pairs = [(spec, after[name]) for name, spec in before.items() if name in after]
    for was, now in pairs:
        breaks += _changes(was, now)
    return breaks or list(dict.fromkeys(_lost_sizes(old, new, pairs)))


def output_breaks(old: Signature, new: Signature) -> Iterator[str]:
    """What either graph does not declare is no change."""
    outputs, in_old_terms = {spec.name: spec for spec in new.outputs}, _translator(old, new)
    for was in old.outputs:
        if not (now := outputs.get(was.name)):
            yield f"output {was.name} is gone"
            continue
        if was.dtype and was.dtype != now.dtype:
            yield f"output {was.name} was {was.dtype} and is {now.dtype}"
        if was.shape is None or now.shape is None:
            continue
        after = [axis and in_old_terms(axis) for axis in now.shape]
        if len(was.shape) != len(after) or any(
            a and b and not same_sum(a, b) for a, b in zip(was.shape, after, strict=True)
        ):
            yield f"output {was.name} was {_shown(was.shape)} and is {_shown(after)}"


def _translator(old: Signature, new: Signature) -> Callable[[Axis], Axis | None]:
    """From an axis of `new` to what `old` would call its size: a dim may have been renamed."""
    shapes = {spec.name: spec.shape for spec in old.inputs}
    pairs = [pair for s in new.inputs for pair in zip(s.shape, shapes.get(s.name, ()), strict=False)]
    olds = {after: before for after, before in reversed(pairs) if isinstance(after, str)}

    def translated(axis: Axis) -> Axis | None:
        terms = [part for term in terms_of(axis) for part in terms_of(olds.get(str(term), term))]
        return sum_of(terms) if olds.keys() >= set(dims_in([axis])) else None

    return translated


def _changes(was: TensorSpec, now: TensorSpec) -> Iterator[str]:
    if was.dtype != now.dtype:
        yield f"input {was.name} was {was.dtype} and is {now.dtype}"
    if len(was.shape) != len(now.shape) or any(
        isinstance(before, int) and isinstance(after, int) and before != after
        for before, after in zip(was.shape, now.shape, strict=True)
    ):
        yield f"input {was.name} was {_shown(was.shape)} and is {_shown(now.shape)}"
    took, takes = was.value_range, now.value_range
    if took and takes and (takes[0] > took[0] or takes[1] < took[1]):
        yield f"input {was.name} had the range {_shown(took)} and has {_shown(takes)}"


def _lost_sizes(old: Signature, new: Signature, pairs: list[tuple[TensorSpec, TensorSpec]]) -> Iterator[str]:
    axes = {
        f"axis {axis} of {was.name}": dims
        for was, now in pairs
        for axis, dims in enumerate(zip(was.shape, now.shape, strict=True))
    }
    in_old_terms = _translator(old, new)
    for axis, (before, after) in list(axes.items()):
        if isinstance(after, str) and not same_sum(before, in_old_terms(after) or before):
            first = next(other for other, (_, dim) in axes.items() if dim == after)
            yield f"{axis} must now have the size of {after if is_sum(after) else first}"
        elif is_sum(after):  # its range follows from those of its terms
            del axes[axis]

    # Each new profile as the sizes that it leaves to the old dims.
    boxes = [_allowed(list(axes.values()), profile) for profile in new.profiles]
    for profile in old.profiles:
        wanted = {str(before): _sizes(before, profile) for before, _ in axes.values()}
        if _is_covered(wanted, boxes):
            continue
        narrowed = [
            f"{axis} took {_span(_sizes(before, profile))} and takes "
            + " or ".join(_span(_sizes(after, each)) for each in new.profiles)
            for axis, (before, after) in axes.items()
            if not _is_covered({"": _sizes(before, profile)}, [{"": _sizes(after, p)} for p in new.profiles])
        ]
        spans = ", ".join(f"{dim} {_span((sizes.min, sizes.max))}" for dim, sizes in profile.items())
        yield from narrowed or [f"the profiles no longer cover {spans}"]


def _sizes(axis: Axis, profile: Profile) -> tuple[int, int]:
    bounds = range_of(axis, profile)
    return bounds.min, bounds.max


def _allowed(axes: list[tuple[Axis, Axis]], profile: Profile) -> Box:
    box: dict[str, tuple[int, int]] = {}
    for before, after in axes:
        low, high = _sizes(after, profile)
        so_far = box.get(str(before), (low, high))
        box[str(before)] = max(low, so_far[0]), min(high, so_far[1])
    return box


def _is_covered(wanted: Box, boxes: Sequence[Box]) -> bool:
    """Whether the boxes together hold it: what sticks out of the first must be held by the rest."""
    if not boxes:
        return False
    inside = dict(wanted)
    for dim, (low, high) in wanted.items():
        least, most = max(low, boxes[0][dim][0]), min(high, boxes[0][dim][1])
        if least > most:
            return _is_covered(wanted, boxes[1:])
        for outside in ((low, least - 1), (most + 1, high)):
            if outside[0] <= outside[1] and not _is_covered({**inside, dim: outside}, boxes[1:]):
                return False
        inside[dim] = least, most
    return True


def _span(sizes: tuple[int, int]) -> str:
    return str(sizes[0]) if sizes[0] == sizes[1] else f"{sizes[0]} to {sizes[1]}"


def _shown(values: Sequence[Any]) -> str:
    return f"[{', '.join('?' if value is None else str(value) for value in values)}]"
