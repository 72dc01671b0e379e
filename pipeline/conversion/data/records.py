"""Where samples come from, and the forms in which they arrive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.errors import SampleError as SampleError


class Record(NamedTuple):
    """One sample before preprocessing.

    Its value is text, a pair of texts, an image, the `Path` or bytes of an image or a recording, or arrays:
    one alone, a tuple in the inputs' order, or a mapping by name.
    """

    where: str
    value: Any


@dataclass(frozen=True)
class LabelPlace:
    """Where a source's labels are, as far as reading its inputs has to know."""

    columns: tuple[str, ...] = ()
    is_scored: bool = False  # False for calibration data beside validation data, which may have none
    has_file: bool = False
    file_inside: str = ""  # the path of that file or folder, if it lies among the source's files

    def holds(self, path: Path) -> bool:
        """Whether a file, by its path in the source, has labels and so no samples."""
        if self.file_inside and path.is_relative_to(self.file_inside):
            return True
        names = [*path.parts[:-1], *([path.stem] if path.suffix == ".npy" else [])]
        return len(self.columns) == 1 and self.columns[0] in names


NO_LABELS = LabelPlace()


class Noted(NamedTuple):
    """A sample's label as the data has it."""

    where: str
    label: Any
    raw: Any = None  # the text or the image, of whose words or pixels the label may speak


def folded(name: str) -> str:
    return name.strip().casefold()


class DataFile(NamedTuple):
    path: Path
    shown: str  # as the user knows it


@dataclass(frozen=True)
class FileSource:
    folder: Path
    uri: str
    strays: int | None = None  # files of another kind, where the folder holds only some of the data's files

    def __str__(self) -> str:
        return self.uri

    def files(self) -> list[DataFile]:
        return self.named(path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())

    def named(self, relative_paths: Iterable[Path]) -> list[DataFile]:
        """In the order of their names, without the hidden ones that editors and archivers leave."""
        names = sorted(relative_paths)
        if len(names) == 1 and self.uri.endswith(f"/{names[0]}"):
            return [DataFile(self.folder / names[0], self.uri)]
        return [
            DataFile(self.folder / name, f"{self.uri.rstrip('/')}/{name}")
            for name in names
            if not any(part.startswith((".", "__MACOSX", "_SUCCESS")) for part in name.parts)
        ]


@dataclass(frozen=True)
class FactorySource:
    factory: Callable[[], Any]
    name: str

    def __str__(self) -> str:
        return self.name


DataSource = FileSource | FactorySource
