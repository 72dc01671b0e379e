"""timm folders: a config.json that names one of timm's architectures, beside its weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from pipeline.convert.checkpoint.description import BATCH, Description, Overrides
from pipeline.convert.checkpoint.locating import read_json
from pipeline.convert.checkpoint.source import CONFIG_FILE, Source
from pipeline.core.errors import ModelError, import_extra
from pipeline.core.signature import TensorSpec

_DRAWS = ("uniform_", "normal_", "kaiming_uniform_")


def describe(source: Source, overrides: Overrides) -> Description:
    config = read_json(source.folder / CONFIG_FILE)
    training = config.get("pretrained_cfg", config)  # older folders have one flat mapping
    if missing := [key for key in ("input_size", "mean", "std") if key not in training]:
        raise ModelError(
            f"{source.folder / CONFIG_FILE} has no {', '.join(missing)}",
            "Save the model with timm.models.save_for_hf.",
        )
    channels, *size = training["input_size"]
    size = list(overrides.image_size or size)
    given, crop_pct = overrides.preprocess, training.get("crop_pct") or 0.875
    return Description(
        inputs=(TensorSpec("pixel_values", "float32", (BATCH, channels, *size)),),
        preprocess={
            "kind": "image",
            "size": size,
            "resize": math.floor(min(size) / crop_pct),
            "crop_mode": training.get("crop_mode") or "center",
            "crop_pct": crop_pct,
            "interpolation": training.get("interpolation") or "bicubic",
            "mean": list((given and given.mean) or training["mean"]),
            "std": list((given and given.std) or training["std"]),
        },
        labels=config.get("label_names") or config.get("labels"),
    )


def build(source: Source, random_start: bool = True) -> Any:
    """The architecture, without its weights."""
    import_extra("timm", "hub", "A timm model")
    import timm

    config = read_json(source.folder / CONFIG_FILE)
    name = config["architecture"]
    if not timm.is_model(str(name)):
        raise ModelError(
            f"{source.folder / CONFIG_FILE} names {name}, which timm {timm.__version__} lacks",
            "Upgrade timm, or set `architecture:` and `inputs:`.",
        )
    # Without weights to load, timm would keep the architecture's own number of classes.
    with nullcontext() if random_start else _without_random_start():
        return timm.create_model(f"local-dir:{source.folder}", num_classes=config.get("num_classes"))


@contextmanager
def _without_random_start() -> Iterator[None]:
    """For parameters that a checkpoint is about to fill: drawing their values takes longer than loading."""
    import torch

    class SkipDraws(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            filled = args[0] if args else (kwargs or {}).get("tensor")
            if getattr(function, "__name__", "") in _DRAWS and isinstance(filled, torch.nn.Parameter):
                return filled.detach().zero_()
            return function(*args, **(kwargs or {}))

    with SkipDraws():
        yield


def output_name(module: Any) -> str:
    return "logits" if getattr(module, "num_classes", 0) else "features"
