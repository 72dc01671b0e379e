"""What a graph takes and gives, and the sizes that its dynamic dims may have."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pipeline.core.errors import ModelError

SIGNATURE_FILE = "signature.json"

Point = Literal["min", "opt", "max"]
POINTS: tuple[Point, ...] = ("min", "opt", "max")

SIDES = ("height", "width")  # the dims of an image

Axis = int | str  # a size, the name of a dynamic dim, or a sum of those: "past + new"


def terms_of(axis: Axis) -> list[Axis]:
    terms = [term.strip() for term in str(axis).split("+")]
    return [int(term) if term.isdecimal() else term for term in terms]


def sum_of(terms: Sequence[Axis]) -> Axis:
    """The one spelling of a sum: its names in their order, and then one number."""
    names, number = [t for t in terms if isinstance(t, str)], sum(t for t in terms if isinstance(t, int))
    return " + ".join([*names, str(number)] if number else names) if names else number


def same_sum(one: Axis, other: Axis) -> bool:
    return Counter(terms_of(one)) == Counter(terms_of(other))


def is_sum(axis: Axis) -> bool:
    return len(terms_of(axis)) > 1


def dims_in(axes: Iterable[Axis]) -> list[str]:
    """The dynamic dims that these axes are, or are sums of."""
    return list(dict.fromkeys(term for axis in axes for term in terms_of(axis) if isinstance(term, str)))


def size_of(axis: Axis, sizes: Mapping[str, int]) -> int:
    return sum(sizes[term] if isinstance(term, str) else term for term in terms_of(axis))


@dataclass(frozen=True)
class DimRange:
    min: int
    opt: int
    max: int


Profile = Mapping[str, DimRange]


def range_of(axis: Axis, profile: Profile) -> DimRange:
    return DimRange(*(size_of(axis, _sizes_at(point, profile)) for point in POINTS))


def _sizes_at(point: Point, profile: Profile) -> dict[str, int]:
    return {dim: getattr(bounds, point) for dim, bounds in profile.items()}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str  # numpy's name for it
    shape: tuple[Axis, ...]
    value_range: tuple[int | float, int | float] | None = None  # inclusive bounds for made-up values

    def shape_with(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(size_of(axis, sizes) for axis in self.shape)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it has this rank and these fixed sizes."""
        return len(shape) == len(self.shape) and all(
            isinstance(axis, str) or axis == size for axis, size in zip(self.shape, shape, strict=True)
        )


@dataclass(frozen=True)
class OutputSpec:
    """None stands for what the graph does not declare, or not as a sum of the inputs' dims."""

    name: str
    dtype: str | None = None
    shape: tuple[Axis | None, ...] | None = None


@dataclass(frozen=True)
class Signature:
    """There is at least one profile, and each covers every dim. Each dim is a whole axis of some input."""

    inputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...] = ({},)
    outputs: tuple[OutputSpec, ...] = ()  # none until the graph is exported, and in older releases

    def __post_init__(self) -> None:
        """An ONNX file may call a dim `past + 1`. With a range of its own, that is a name and no sum."""
        if names := {dim: dim.replace("+", "plus") for dim in self.profiles[0] if is_sum(dim)}:
            inputs = (replace(s, shape=tuple(names.get(str(a), a) for a in s.shape)) for s in self.inputs)
            profiles = ({names.get(dim, dim): bounds for dim, bounds in p.items()} for p in self.profiles)
            vars(self).update(inputs=tuple(inputs), profiles=tuple(profiles))

    def sizes(self, point: Point, profile: int = 0) -> dict[str, int]:
        return _sizes_at(point, self.profiles[profile])

    def shapes(self, point: Point, profile: int = 0) -> dict[str, tuple[int, ...]]:
        sizes = self.sizes(point, profile)
        return {spec.name: spec.shape_with(sizes) for spec in self.inputs}

    def cases(self) -> Iterator[tuple[str, dict[str, int]]]:
        """The name and dim sizes of each distinct corner: `opt`, `min`, `max`, `profile1-opt`, ..."""
        seen: list[dict[str, int]] = []
        optimum_first: tuple[Point, ...] = ("opt", "min", "max")
        for profile in range(len(self.profiles)):
            for point in optimum_first:
                sizes = self.sizes(point, profile)
                if sizes not in seen:
                    seen.append(sizes)
                    yield (f"profile{profile}-{point}" if profile else point), sizes

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """Each dim's size in a call whose inputs have these shapes. Raises if they contradict each other."""
        axes = [
            (spec.name, axis, size)
            for spec in self.inputs
            for axis, size in zip(spec.shape, shapes[spec.name], strict=True)
            if isinstance(axis, str)
        ]
        sizes = {axis: size for _, axis, size in reversed(axes) if not is_sum(axis)}
        for name, axis, size in axes:
            if size != (expected := size_of(axis, sizes)):
                others = {next(name for name, other, _ in axes if other == dim) for dim in dims_in([axis])}
                raise ModelError(
                    f"{axis} is {expected} in {' and '.join(sorted(others))} and {size} in {name}",
                    "Make them equal.",
                )
        return {axis: size for _, axis, size in axes if not is_sum(axis)}

    def require_validated(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """A graph would run other sizes too, but a model may branch on a size, and only these were tried."""
        sizes = self.sizes_of(shapes)
        if not any(all(p[dim].min <= sizes[dim] <= p[dim].max for dim in sizes) for p in self.profiles):
            given = ", ".join(f"{dim} {size}" for dim, size in sizes.items())
            taken = "; or ".join(
                ", ".join(f"{dim} {p[dim].min} to {p[dim].max}" for dim in sizes) for p in self.profiles
            )
            raise ModelError(
                f"The release cannot take {given}. It was validated for {taken}",
                "Split or pad the inputs, or widen `dims` and run again.",
            )

    def save(self, folder: Path) -> None:
        import msgspec  # a machine that only tests a backend does without it

        folder.mkdir(parents=True, exist_ok=True)
        (folder / SIGNATURE_FILE).write_bytes(msgspec.json.encode(self, order="deterministic"))

    @classmethod
    def load(cls, folder: Path) -> "Signature":
        import msgspec

        return msgspec.json.decode((folder / SIGNATURE_FILE).read_bytes(), type=cls)
