"""Finding a source's checkpoint, and telling its format from its content. None of this needs PyTorch."""

import json
import re
import zipfile
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.conversion.checkpoint.source import (
    CONFIG_FILE,
    HUB_WEIGHTS,
    INDEX_SUFFIX,
    Source,
    may_be_a_model,
)
from pipeline.core.errors import ModelError
from pipeline.core.wording import some_of

MAX_JSON_BYTES = 64 << 20
# Weights barely compress, so an archive that grows this much is not a model.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 256 << 20

UPLOAD_AGAIN = "Save or upload it again."
TRUST_PICKLE = "If you trust whoever wrote it, set `trust_pickle: true` on this model."

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class FileFormat(Enum):
    SAFETENSORS = "safetensors"
    TORCH_ZIP = "torch.save"
    PICKLE = "torch.save before PyTorch 1.6"
    TORCHSCRIPT = "TorchScript"
    EXPORTED_PROGRAM = "torch.export"
    SHARD_INDEX = "an index of shards"
    ONNX = "ONNX"


def find_checkpoint(source: Source) -> tuple[Path, str | None]:
    """The file with the weights, and the `key` within it. A key may start with the file's name."""
    files = {
        path.relative_to(source.folder).as_posix(): path
        for path in sorted(source.folder.rglob("*"))
        if path.is_file() and not path.name.startswith(".")
    }
    key = source.loading.key
    for name, path in files.items():
        if key and f"{key}/".startswith(f"{name}/"):
            return path, key[len(name) + 1 :] or None
    candidates = list(files) if len(files) == 1 else _candidates(files, source)
    if len(candidates) == 1:
        return files[candidates[0]], key
    if not candidates:
        raise ModelError(
            f"{source.folder} has no checkpoint among its files ({some_of(list(files), 5) or 'none'})",
            "Point `source:` at the file itself, or at a folder that has one.",
        )
    raise ModelError(
        f"{source.folder} holds several checkpoints: {some_of(candidates, 5)}",
        f"Point `source:` at one of them, or choose one with `key: {candidates[0]}`.",
    )


def _candidates(files: dict[str, Path], source: Source) -> list[str]:
    names = [name for name in files if may_be_a_model(name)]
    if CONFIG_FILE in files and not source.factory:
        if own := [name for name in HUB_WEIGHTS if name in files]:
            return own[:1]
        # Weights further down, as in checkpoint-500/, were not saved with this configuration.
        names = [name for name in names if "/" not in name or name.endswith(".onnx")]
    for index in [files[name] for name in names if name.endswith(INDEX_SUFFIX)]:
        # An earlier save with another number of shards leaves its own behind.
        shards = {_unnumbered(index.parent / shard) for shard in shard_names(index)}
        names = [name for name in names if _unnumbered(files[name]) not in shards]
    names = [name for name in names if "/" not in name] or names
    # The hub's convention: these are the same weights twice.
    if any(name.removesuffix(INDEX_SUFFIX) == "model.safetensors" for name in names):
        names = [name for name in names if not name.startswith("pytorch_model.")]
    # A factory takes weights; without one, only a graph can be the model.
    return [name for name in names if name.endswith(".onnx") != bool(source.factory)] or names


def _unnumbered(file: Path) -> Path:
    return file.with_name(re.sub(r"\d+", "0", file.name))


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map", UPLOAD_AGAIN)
    return sorted({inside_folder(name, index) for name in weight_map.values()})


def inside_folder(name: object, named_by: Path) -> str:
    """A relative path that one of the source's files names, once it is known to stay in the source."""
    path = PurePosixPath(str(name))
    if path.is_absolute() or ".." in path.parts:
        raise ModelError(
            f"{named_by} refers to {name}, which is outside its folder",
            "Save the model again, with all its files in one folder.",
        )
    return path.as_posix()


def refuse_placeholder(file: Path) -> bytes:
    """Name the files that are not what they stand for. Returns the first bytes of any other."""
    if not file.is_file():
        raise ModelError(f"{file} is missing", "Upload all of the model's files.")
    with file.open("rb") as stream:
        head = stream.read(512)
    if not head:
        raise ModelError(f"{file} is empty", UPLOAD_AGAIN)
    if head.startswith(_LFS_POINTER):
        raise ModelError(
            f"{file} is a Git LFS pointer, not the file itself", "Run `git lfs pull` and upload it again."
        )
    return head


def format_of(file: Path) -> FileFormat:
    head = refuse_placeholder(file)
    if file.name.endswith(INDEX_SUFFIX):
        return FileFormat.SHARD_INDEX
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(file)
    if head[8:10] in (b'{"', b"{}", b"{ "):
        return FileFormat.SAFETENSORS
    if head.startswith(b"\x80"):
        return FileFormat.PICKLE
    if head.startswith(b"\x08") or file.suffix.lower() == ".onnx":  # a ModelProto starts with ir_version
        return FileFormat.ONNX
    raise ModelError(
        f"{file} is cut off or is not a checkpoint: it starts with {head[:16]!r}",
        "Use a file from torch.save, torch.jit.save or torch.export.save, safetensors, ONNX or a .tar.gz.",
    )


def expansion_limit(archive: Path) -> int:
    return max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size)


def too_large(archive: Path) -> ModelError:
    return ModelError(
        f"{archive} expands to over {expansion_limit(archive):,} bytes, the limit for an archive of its size",
        "If it really is a model, upload it uncompressed.",
    )


def _zip_format(file: Path) -> FileFormat:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise ModelError(f"{file} is cut off: its zip directory is missing", UPLOAD_AGAIN) from error
    if sum(member.file_size for member in members) > expansion_limit(file):
        raise too_large(file)
    names = {member.filename.partition("/")[2] or member.filename for member in members}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return FileFormat.EXPORTED_PROGRAM
    if "data.pkl" not in names:
        raise ModelError(f"{file} is a zip file that PyTorch did not write", "Unpack it, or use a .tar.gz.")
    return FileFormat.TORCHSCRIPT if "constants.pkl" in names else FileFormat.TORCH_ZIP


def read_json(file: Path, expected: type = dict) -> Any:
    """A configuration file of the source, which is not trusted to be well formed."""
    refuse_placeholder(file)
    if file.stat().st_size > MAX_JSON_BYTES:
        raise ModelError(
            f"{file} is larger than the {MAX_JSON_BYTES >> 20} MiB allowed for JSON", UPLOAD_AGAIN
        )
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is cut off, or is not JSON ({error})", UPLOAD_AGAIN) from error
    if not isinstance(value, expected):
        raise ModelError(f"{file} holds a {type(value).__name__}, not a {expected.__name__}", UPLOAD_AGAIN)
    return value
