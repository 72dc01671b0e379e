"""The rounded weights of a graph. Every dialect is written from them."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pipeline.conversion.precision.blocks.rounding import Rounded

_INDEX_FILE = "weights.json"


@dataclass(frozen=True)
class StoredMatrix:
    layers: list[str]  # by their nodes' names
    table: str | None  # by its constant's name
    bits: int
    file: str

    def read(self, folder: Path) -> Rounded:
        return Rounded.load(folder / self.file, self.bits)


@dataclass
class WeightScheme:
    matrices: list[StoredMatrix] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # why a layer or a table is wider than was asked
    errors: dict[str, float] = field(default_factory=dict)  # of a layer's output, in the bits that were asked

    def add(self, folder: Path, layers: list[str], table: str | None, rounded: Rounded) -> None:
        stored = StoredMatrix(layers, table, rounded.bits, f"{len(self.matrices):05d}.safetensors")
        rounded.save(folder / stored.file)
        self.matrices.append(stored)

    def save(self, folder: Path) -> None:
        (folder / _INDEX_FILE).write_bytes(msgspec.json.encode(self))

    @classmethod
    def load(cls, folder: Path) -> "WeightScheme":
        return msgspec.json.decode((folder / _INDEX_FILE).read_bytes(), type=cls)
