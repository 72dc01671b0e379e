"""Unpacking a tar archive that is not trusted."""

import gzip
import io
import shutil
import tarfile
import zlib
from pathlib import Path

from pipeline.conversion.checkpoint.locating import (
    UPLOAD_AGAIN,
    expansion_limit,
    inside_folder,
    refuse_placeholder,
    too_large,
)
from pipeline.core.errors import ModelError

MAX_MEMBERS = 10_000

_GZIP = b"\x1f\x8b"


def is_tar(file: Path) -> bool:
    """By content: checkpoint.pth.tar is usually a plain torch.save file."""
    head = refuse_placeholder(file)
    return head.startswith(_GZIP) or head[257:262] == b"ustar"


def unpack(archive: Path, folder: Path) -> None:
    """Regular files only. Folders that enclose all of them are dropped."""
    with archive.open("rb") as raw:
        stream = _Limited(gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw, archive)
        try:
            with tarfile.open(fileobj=stream, mode="r|") as tar:  # type: ignore[call-overload]
                _extract(tar, archive, folder)
            while stream.read(1 << 20):  # gzip's checksum comes last
                pass
        except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ModelError(f"{archive} is cut off or damaged ({error})", UPLOAD_AGAIN) from error
    while len(children := list(folder.iterdir())) == 1 and children[0].is_dir():
        enclosing = children[0].rename(folder / ".enclosing")
        for child in enclosing.iterdir():
            child.rename(folder / child.name)
        enclosing.rmdir()


class _Limited:
    """Counts what is read, since a header can be as large as a file."""

    def __init__(self, stream: io.BufferedIOBase, archive: Path) -> None:
        self._stream = stream
        self._archive = archive
        self._left = expansion_limit(archive)

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._left -= len(data)
        if self._left < 0:
            raise too_large(self._archive)
        return data


def _extract(tar: tarfile.TarFile, archive: Path, folder: Path) -> None:
    left = expansion_limit(archive)
    for count, member in enumerate(tar, 1):
        if count > MAX_MEMBERS:
            raise ModelError(
                f"{archive} has more than {MAX_MEMBERS:,} entries", "Pack only the model's files."
            )
        file = folder / inside_folder(member.name, archive)
        if member.isdir() or file.name.startswith("."):  # such as the ._ files of macOS
            continue
        if not member.isfile():
            raise ModelError(
                f"{archive} has a link or a device, {member.name}",
                "Pack real files, with `tar --dereference`.",
            )
        if (left := left - member.size) < 0:  # a sparse file takes no room in the stream
            raise too_large(archive)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("xb") as target:
                shutil.copyfileobj(tar.extractfile(member), target)  # type: ignore[arg-type]
        except (FileExistsError, NotADirectoryError) as error:
            raise ModelError(f"{archive} has {member.name} twice", "Pack it again.") from error
