"""What a model takes: its inputs, and the sizes that their dynamic dims may have."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

SIGNATURE_FILE = "signature.json"

Point = Literal["min", "opt", "max"]
POINTS: tuple[Point, ...] = ("min", "opt", "max")


@dataclass(frozen=True)
class DimRange:
    min: int
    opt: int
    max: int


Profile = Mapping[str, DimRange]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str  # numpy's name for it
    shape: tuple[int | str, ...]  # a string names a dynamic dim
    value_range: tuple[float, float] | None = None  # inclusive bounds for made-up values

    def shape_with(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in self.shape)


@dataclass(frozen=True)
class Signature:
    """There is at least one profile, and each covers every dynamic dim of the inputs."""

    inputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...] = ({},)

    def sizes(self, point: Point, profile: int = 0) -> dict[str, int]:
        return {dim: getattr(bounds, point) for dim, bounds in self.profiles[profile].items()}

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

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Signature":
        inputs = tuple(
            TensorSpec(
                spec["name"],
                spec["dtype"],
                tuple(spec["shape"]),
                tuple(spec["value_range"]) if spec.get("value_range") else None,
            )
            for spec in data["inputs"]
        )
        profiles = tuple(
            {dim: DimRange(**bounds) for dim, bounds in profile.items()} for profile in data["profiles"]
        )
        return cls(inputs, profiles)

    def save(self, folder: Path) -> None:
        (folder / SIGNATURE_FILE).write_text(json.dumps(self.to_json(), sort_keys=True))

    @classmethod
    def load(cls, folder: Path) -> "Signature":
        return cls.from_json(json.loads((folder / SIGNATURE_FILE).read_text()))
