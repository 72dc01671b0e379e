"""timm folders: a config.json that names one of timm's architectures, beside its weights."""

import math
from functools import partial
from typing import Any

from pipeline.conversion.checkpoint.description import BATCH, Description, Overrides
from pipeline.conversion.checkpoint.locating import read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source
from pipeline.core.errors import ModelError, import_extra
from pipeline.core.signature import Signature, TensorSpec
from pipeline.runtime.preprocess.settings import ImageSettings


def describe(source: Source, overrides: Overrides) -> Description:
    config = read_json(source.folder / CONFIG_FILE)
    training = config.get("pretrained_cfg", config)  # older folders have one flat mapping
    if missing := [key for key in ("input_size", "mean", "std") if key not in training]:
        raise ModelError(
            f"{source.folder / CONFIG_FILE} has no {', '.join(missing)}",
            "Save the model with timm.models.save_for_hf.",
        )
    channels, *size = training["input_size"]
    height, width = overrides.image_size or size
    given, crop_pct = overrides.preprocess, training.get("crop_pct") or 0.875
    return Description(
        inputs=(TensorSpec("pixel_values", "float32", (BATCH, channels, height, width)),),
        preprocess=ImageSettings(
            size=(height, width),
            resize=math.floor(min(height, width) / crop_pct),
            crop_mode=training.get("crop_mode") or "center",
            crop_pct=crop_pct,
            interpolation=training.get("interpolation") or "bicubic",
            mean=tuple((given and given.mean) or training["mean"]),
            std=tuple((given and given.std) or training["std"]),
        ),
        labels=config.get("label_names") or config.get("labels"),
    )


def build(source: Source, signature: Signature) -> Any:
    """The architecture, without its weights."""
    import_extra("timm", "hub", "A timm model")
    import timm

    from pipeline.conversion.checkpoint.module.image_sizes import (
        pad_to_patches,
        takes_other_sizes,
        timm_settings,
    )

    config = read_json(source.folder / CONFIG_FILE)
    name = config["architecture"]
    if not timm.is_model(str(name)):
        raise ModelError(
            f"{source.folder / CONFIG_FILE} names {name}, which timm {timm.__version__} lacks",
            "Upgrade timm, or set `architecture:` and `inputs:`.",
        )
    # Without weights to load, timm would keep the architecture's own number of classes.
    create = partial(timm.create_model, f"local-dir:{source.folder}", num_classes=config.get("num_classes"))
    model, own = create(), config.get("pretrained_cfg", config)["input_size"][1:]
    if takes_other_sizes(signature, own) and (settings := timm_settings(model, own)):
        del model
        return pad_to_patches(create(**settings))
    return model
