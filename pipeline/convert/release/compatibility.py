"""What would break, for the callers of one release, if they were given another. Callers go by names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.core.signature import Profile, Signature, TensorSpec
from pipeline.runtime.judging.figures import output_called

Box = Mapping[str, tuple[int, int]]  # the least and the greatest size of each dim
Outputs = Mapping[str, Mapping[str, Any]]  # as the `interface` stage gives them


def input_breaks(old: Signature, new: Signature) -> list[str]:
    """Empty if `new` takes whatever `old` does."""
    before, after = ({spec.name: spec for spec in side.inputs} for side in (old, new))
    breaks = [f"input {name} is gone" for name in before if name not in after]
    breaks += [f"input {name} is new" for name in after if name not in before]
    pairs = [(spec, after[name]) for name, spec in before.items() if name in after]
    for was, now in pairs:
        breaks += _changes(was, now)
    return breaks or list(dict.fromkeys(_lost_sizes(old, new, pairs)))


def output_breaks(old: Outputs, new: Outputs, taken: Signature) -> Iterator[str]:
    """`taken` is what the old one takes. What either graph does not declare is no change."""
    dims = {f"{spec.name}[{axis}]": dim for spec in taken.inputs for axis, dim in enumerate(spec.shape)}
    for name, was in old.items():
        if name not in new:
            yield f"{output_called(name)} is gone"
            continue
        now = new[name]
        if was.get("dtype", now["dtype"]) != now["dtype"]:
            yield f"{output_called(name)} was {was['dtype']} and is {now['dtype']}"
        if was.get("shape") is None or now["shape"] is None:
            continue
        before, after = ([dims.get(axis, axis) for axis in side["shape"]] for side in (was, now))
        if len(before) != len(after) or any(
            a != b and None not in (a, b) for a, b in zip(before, after, strict=True)
        ):
            yield f"{output_called(name)} was {_shown(before)} and is {_shown(after)}"


def _changes(was: TensorSpec, now: TensorSpec) -> Iterator[str]:
    if was.dtype != now.dtype:
        yield f"input {was.name} was {was.dtype} and is {now.dtype}"
    if len(was.shape) != len(now.shape) or any(
        isinstance(before, int) and isinstance(after, int) and before != after
        for before, after in zip(was.shape, now.shape, strict=True)
    ):
        yield f"input {was.name} was {_shown(was.shape)} and is {_shown(now.shape)}"
    if (
        (took := was.value_range)
        and (takes := now.value_range)
        and (takes[0] > took[0] or takes[1] < took[1])
    ):
        yield f"input {was.name} had the range {_shown(took)} and has {_shown(takes)}"


def _lost_sizes(old: Signature, new: Signature, pairs: list[tuple[TensorSpec, TensorSpec]]) -> Iterator[str]:
    axes = {
        f"axis {axis} of {was.name}": dims
        for was, now in pairs
        for axis, dims in enumerate(zip(was.shape, now.shape, strict=True))
    }
    tied: dict[str, tuple[str, int | str]] = {}
    for axis, (before, after) in axes.items():
        if isinstance(after, str) and (first := tied.setdefault(after, (axis, before)))[1] != before:
            yield f"{axis} must now have the size of {first[0]}"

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


def _sizes(dim: int | str, profile: Profile) -> tuple[int, int]:
    return (profile[dim].min, profile[dim].max) if isinstance(dim, str) else (dim, dim)


def _allowed(axes: list[tuple[int | str, int | str]], profile: Profile) -> Box:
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
