"""timm folders: a config.json that names one of timm's architectures, beside its weights."""

import math
from typing import Any

from pipeline.errors import ModelError, import_extra
from pipeline.models.description import BATCH, Description, Overrides
from pipeline.models.files import read_json
from pipeline.models.source import CONFIG_FILE, Source
from pipeline.tensors.signature import TensorSpec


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
    given = overrides.preprocess
    return Description(
        inputs=(TensorSpec("pixel_values", "float32", (BATCH, channels, *size)),),
        preprocess={
            "kind": "image",
            "size": size,
            "resize": math.floor(min(size) / (training.get("crop_pct") or 0.875)),
            "crop_mode": training.get("crop_mode", "center"),
            "crop_pct": training.get("crop_pct"),
            "interpolation": training.get("interpolation", "bicubic"),
            "mean": list((given and given.mean) or training["mean"]),
            "std": list((given and given.std) or training["std"]),
        },
        labels=config.get("label_names") or config.get("labels"),
    )


def build(source: Source) -> Any:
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
    return timm.create_model(f"local-dir:{source.folder}", num_classes=config.get("num_classes"))


def output_name(module: Any) -> str:
    return "logits" if getattr(module, "num_classes", 0) else "features"
