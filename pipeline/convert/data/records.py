"""Where samples come from, and the forms in which they arrive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pipeline.core.errors import SampleError as SampleError

RawKind = Literal["images", "text", "audio"]  # what a model's preprocessing takes
MEDIA_SUFFIXES: dict[RawKind, tuple[str, ...]] = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm"),
    "audio": (".wav", ".flac", ".ogg", ".mp3"),
}


class Record(NamedTuple):
    """One sample before preprocessing.

    Its value is text, a pair of texts, an image, the `Path` or bytes of an image or a recording, or arrays:
    one alone, a tuple in the inputs' order, or a mapping by name.
    """

    where: str
    value: Any


@dataclass(frozen=True)
class Chat:
    """A conversation, which a decoder's chat template makes a text of."""

    messages: list[dict[str, Any]]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def is_media(value: Any) -> bool:
    """A file, its bytes, or a PIL image."""
    return isinstance(value, Path | bytes) or hasattr(value, "getbands")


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
