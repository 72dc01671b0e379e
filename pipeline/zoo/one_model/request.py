"""What `convert` was asked for, and the zoo that says the same."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.core import hardware
from pipeline.core.backends import TRAITS
from pipeline.core.errors import UsageError
from pipeline.zoo.locations import local_path
from pipeline.zoo.one_model.yaml_text import document
from pipeline.zoo.schema import labels_spelt_out
from pipeline.zoo.values import BackendWord

Keys = tuple[str, ...]
Setting = tuple[Keys, Any]

# The options that stand for a model's key of another name.
OPTIONS: dict[str, Keys] = {
    "precision": ("precisions",),
    "data": ("data", "calibration"),
    "validation_data": ("data", "validation"),
    "labels": ("data", "labels"),
    "columns": ("data", "columns"),
    "metric": ("quality", "metric"),
    "max_drop": ("quality", "max_drop"),
}
ZOO_FILE = "<convert>"  # what reports call the zoo, as if it lay in the working folder

_WITHOUT_A_GPU = {"cpu": "onnxruntime", "vulkan": "vulkan"}
_SUFFIXES = re.compile(r"(\.(safetensors|pt2?|pth|ckpt|bin|onnx|ts|jit|pkl|index|json|tar|gz|tgz))+$", re.I)
_SAYS_NOTHING = re.compile(r"(pytorch_)?model|weights|checkpoints?([-_]\d+)?|best|last|final", re.I)


@dataclass(frozen=True, kw_only=True)
class Request:
    source: str
    name: str
    output: str
    targets: Sequence[str]
    backend: str | None
    settings: Sequence[Setting]

    def as_zoo(self) -> str:
        """Paths stay as they were given, so it is for the working folder."""
        model = {"name": self.name, "source": self.source}
        for keys, value in self.settings:
            _put(model, keys, value)
        targets = dict(_target(word, self.backend) for word in self.targets)
        if self.backend and not any("gpu" in target for target in targets.values()):
            raise UsageError("`backend` is for a GPU, and `targets` names none", "Leave it out.")
        return document(self.output, targets, model)


def settings_of(**options: Any) -> list[Setting]:
    """An option is one of `OPTIONS`, or else a model's key. Those that are None were not given."""
    return [
        (OPTIONS.get(name, (name,)), _as_factory(value) if name.endswith("data") else value)
        for name, value in options.items()
        if value is not None
    ]


def _as_factory(data: Any) -> Any:
    return {"factory": data} if isinstance(data, str) and re.search(r"\.py:[\w.]+$", data) else data


def name_of(source: str) -> str:
    """That of the file or folder, or of the folder above where it is one such as `model.pt`."""
    _, scheme, rest = source.partition("://")
    path = rest.partition("@")[0] if source.startswith("hf://") else rest if scheme else local_path(source)
    names = [_SUFFIXES.sub("", part) for part in reversed(PurePosixPath(path).parts)]
    name = next((name for name in names if not _SAYS_NOTHING.fullmatch(name)), "")
    return re.sub(r"[^\w.+=@-]+", "-", name).strip(".+=@-") or "model"


def zoo_file() -> Path:
    return Path.cwd() / ZOO_FILE


def _put(section: dict[str, Any], keys: Keys, value: Any, above: Keys = ()) -> None:
    key, below = keys[0], keys[1:]
    if below and key in section and (*above, key) == OPTIONS["labels"]:
        section[key] = labels_spelt_out(section[key])
    if below and isinstance(section.setdefault(key, {}), dict):
        _put(section[key], below, value, (*above, key))
    elif not below and isinstance(value, Mapping) and value:
        for inner, item in value.items():
            _put(section, (key, inner), item, above)
    elif key in section:
        raise UsageError(f"`{'.'.join((*above, key))}` is given twice", "Give it in one way.")
    else:
        section[key] = value


def _target(word: str, backend: str | None) -> tuple[str, dict[str, str]]:
    if (name := word.strip().lower()) in _WITHOUT_A_GPU:
        return name, {"backend": _WITHOUT_A_GPU[name]}
    gpu = hardware.canonical_gpu(word)
    if not gpu or (hardware.compute_capability(gpu) is None and not backend):
        raise UsageError(
            f"`targets` has {word[:60]!r}, which is neither cpu nor a known GPU",
            "Give cpu, vulkan, a product such as L4 or RTX-4090, or a compute capability such as sm89.",
        )
    return gpu.lower(), {"backend": _backend_for(gpu, backend), "gpu": gpu}


def _backend_for(gpu: str, asked: str | None) -> str:
    for_gpus = [traits for traits in TRAITS.values() if traits.gpu != "none"]
    if asked is None:
        if installed := next((traits for traits in for_gpus if traits.installed_version()), None):
            return installed.name
        raise UsageError(
            f"An engine for {gpu} needs TensorRT, which is not installed",
            "Install convert-fleet[tensorrt] to build on that GPU, or convert-fleet[rtx] to build anywhere. "
            "If only a cluster has it, name it with `backend`.",
        )
    try:
        named = TRAITS[TypeAdapter(BackendWord).validate_python(asked)]
    except ValidationError:
        named = None
    if named is None or named not in for_gpus:
        names = " or ".join(traits.name for traits in for_gpus)
        raise UsageError(f"`backend` is {asked[:60]!r}, which builds for no GPU", f"Give {names}.")
    return named.name
