"""A model's files on this machine, and how the zoo says to read them. The driver imports this module."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.core.tasks import ONLY_GRAPH

CONFIG_FILE = "config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
INDEX_SUFFIX = ".index.json"
# The names that timm and transformers load, in their order of preference.
HUB_WEIGHTS = tuple(
    f"{name}{index}" for name in ("model.safetensors", "pytorch_model.bin") for index in ("", INDEX_SUFFIX)
)
WEIGHT_SUFFIXES = frozenset(
    {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar", ".pt2", ".ts", ".jit", ".torchscript", ".pkl"}
)
# What trainers leave beside a model.
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "training_args", "rng_state")


@dataclass(frozen=True)
class Loading:
    key: str | None = None
    submodule: str | None = None
    trust_pickle: bool = False
    trust_remote_code: bool = False
    task: str | None = None


@dataclass(frozen=True)
class Source:
    folder: Path
    factory: Callable[[], Any] | None = None
    loading: Loading = Loading()
    graph: str = ONLY_GRAPH
    is_merged: bool = False  # whether an adapter is merged into its base, or runs beside it as in training


def holds_weights(path: str) -> bool:
    """By name alone: whether a file is weights, or their index, and so says nothing of the architecture."""
    return PurePosixPath(path).suffix.lower() in WEIGHT_SUFFIXES | {".onnx"} or path.endswith(INDEX_SUFFIX)


def may_be_a_model(path: str) -> bool:
    return holds_weights(path) and not PurePosixPath(path).name.startswith(_TRAINING_STATE)
