"""Where the samples lie in a model's inputs, and which optimization profile a sample belongs to."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pipeline.core.batches import Arrays
from pipeline.core.signature import (
    DimRange,
    Profile,
    Signature,
    TensorSpec,
    dims_in,
    is_sum,
    range_of,
    size_of,
)


class Sample(NamedTuple):
    """Every input at its full rank. The batch axis has size 1 if `stackable`; else this is a whole call."""

    arrays: Arrays
    stackable: bool = True


@dataclass(frozen=True)
class Layout:
    signature: Signature

    @cached_property
    def batch_dim(self) -> int | str | None:
        """The dim called batch, or else the first axis of the first input that has one."""
        shapes = [spec.shape for spec in self.signature.inputs if spec.shape]
        named = (dim for shape in shapes for dim in shape if str(dim).lower() in ("batch", "batch_size"))
        dim = next(named, shapes[0][0] if shapes else None)
        if not isinstance(dim, str):
            return dim
        # The rows of a [nodes, nodes] matrix are not samples, nor are those that `rows + 1` offsets index.
        summed = dims_in(axis for shape in shapes for axis in shape if is_sum(axis))
        return None if is_sum(dim) or dim in summed or any(shape.count(dim) > 1 for shape in shapes) else dim

    def batch_axis(self, spec: TensorSpec) -> int | None:
        """None for an input that the samples of a batch share, such as a scalar."""
        dim = self.batch_dim
        if isinstance(dim, str):
            return spec.shape.index(dim) if dim in spec.shape else None
        return 0 if spec.shape[:1] == (dim,) else None

    def of_inputs(self, names: Container[str]) -> "Layout":
        """With only the first input and those that are named."""
        first, *others = self.signature.inputs
        return Layout(replace(self.signature, inputs=(first, *(s for s in others if s.name in names))))

    def batch_size(self, sizes: Mapping[str, int]) -> int:
        return size_of(self.batch_dim or 1, sizes)

    def batch_range(self, profile: Profile) -> DimRange:
        return range_of(self.batch_dim or 1, profile)

    def axis_range(self, spec: TensorSpec, axis: int) -> DimRange:
        """Over all profiles, with the first one's optimum."""
        ranges = [range_of(spec.shape[axis], profile) for profile in self.signature.profiles]
        return DimRange(min(r.min for r in ranges), ranges[0].opt, max(r.max for r in ranges))

    def axes(self, sample: Sample) -> Iterable[tuple[TensorSpec, int | str, int]]:
        """Each input's dims with the sample's sizes, but for the batch axis."""
        for spec in self.signature.inputs:
            skipped = self.batch_axis(spec) if sample.stackable else None
            for axis, (dim, size) in enumerate(zip(spec.shape, sample.arrays[spec.name].shape, strict=True)):
                if axis != skipped:
                    yield spec, dim, size

    def sizes(self, sample: Sample) -> dict[str, int]:
        return {dim: size for _, dim, size in self.axes(sample) if isinstance(dim, str) and not is_sum(dim)}

    def placed(self, sizes: Mapping[str, int]) -> tuple[Profile, dict[str, int]]:
        """The first profile that holds these sizes. Failing that, the nearest, and its nearest sizes."""

        def clamped(profile: Profile) -> dict[str, int]:
            return {dim: min(max(size, profile[dim].min), profile[dim].max) for dim, size in sizes.items()}

        def distance(profile: Profile) -> tuple[int, int]:
            changes = [size - sizes[dim] for dim, size in clamped(profile).items()]
            return -sum(change for change in changes if change < 0), sum(changes)  # Pad rather than cut.

        profile = min(self.signature.profiles, key=distance)
        return profile, clamped(profile)

    def shape_of_one(self, spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
        batch_axis = self.batch_axis(spec)
        return tuple(1 if axis == batch_axis else size_of(dim, sizes) for axis, dim in enumerate(spec.shape))


def shown_shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def shown_inputs(signature: Signature) -> str:
    return ", ".join(f"{spec.name} ({spec.dtype} {shown_shape(spec.shape)})" for spec in signature.inputs)
