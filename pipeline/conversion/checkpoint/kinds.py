"""Telling what a source is."""

from enum import Enum
from pathlib import Path

from pipeline.conversion.checkpoint.locating import FileFormat, find_checkpoint, format_of, read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source, holds_weights
from pipeline.core.errors import ModelError


class Kind(Enum):
    FACTORY = "a factory and a checkpoint"
    TIMM = "a timm folder"
    TRANSFORMERS = "a transformers folder"
    ONNX = "an ONNX file"
    EXPORTED_PROGRAM = "a torch.export archive"
    SAVED_MODULE = "a TorchScript file or a pickled module"


FOLDER_KINDS = frozenset({Kind.TIMM, Kind.TRANSFORMERS})


def kind_of(source: Source) -> Kind:
    if source.factory:
        return Kind.FACTORY
    config = read_json(source.folder / CONFIG_FILE) if (source.folder / CONFIG_FILE).is_file() else {}
    has_weights = any(holds_weights(path.name) and path.suffix != ".onnx" for path in source.folder.iterdir())
    if not has_weights and any(source.folder.rglob("*.onnx")):
        config = {}  # an exported graph, with its model's configuration beside it
    if "architecture" in config and ("pretrained_cfg" in config or "input_size" in config):
        return Kind.TIMM
    if "model_type" in config:
        return Kind.TRANSFORMERS
    if config and not any(holds_weights(path.name) for path in source.folder.rglob("*")):
        raise ModelError(
            f"{source.folder / CONFIG_FILE} was written by neither timm nor transformers",
            "Set `architecture:` and `inputs:`.",
        )
    file, _ = find_checkpoint(source)
    match format_of(file):
        case FileFormat.ONNX:
            return Kind.ONNX
        case FileFormat.EXPORTED_PROGRAM:
            return Kind.EXPORTED_PROGRAM
        case FileFormat.TORCHSCRIPT:
            return Kind.SAVED_MODULE
        case FileFormat.TORCH_ZIP | FileFormat.PICKLE if source.loading.trust_pickle:
            return Kind.SAVED_MODULE
    raise no_architecture(file)


def no_architecture(file: Path) -> ModelError:
    return ModelError(
        f"{file} holds weights, and nothing says which architecture they belong to",
        "Set `architecture:` and `inputs:`, or point `source:` at a whole timm or transformers folder. "
        "A module that was pickled whole needs `trust_pickle: true`.",
    )
