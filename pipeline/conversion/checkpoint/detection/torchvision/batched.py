"""A detector's forward() for a tensor of images, with the same number of rows for each."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.ssd import SSD

from pipeline.conversion.checkpoint.detection.torchvision import one_stage, two_stage
from pipeline.conversion.checkpoint.detection.torchvision.boxes import Detections, Size
from pipeline.conversion.checkpoint.detection.torchvision.loops import OUT
from pipeline.conversion.checkpoint.detection.torchvision.pixels import pasted
from pipeline.core.errors import ModelError

NO_LABEL = -1


def detect(model: Any, images: Tensor) -> Detections:
    size = images.shape[2], images.shape[3]
    if model.transform.fixed_size is None and not all(isinstance(side, int) for side in size):
        raise ModelError(
            f"torchvision's {type(model).__name__} has other anchors for each size of image",
            "Give the height and the width one size each in `inputs`. The batch may stay dynamic.",
        )
    # The transform takes one image at a time, so it is only asked for its sizes.
    image, _ = model.transform([images.new_zeros(images.shape[1:])])
    resized, (height, width) = image.image_sizes[0], image.tensors.shape[2:]
    images = model.transform.normalize(images)
    if not all(isinstance(old, int) and old == new for old, new in zip(size, resized, strict=True)):
        images = functional.interpolate(images, resized, mode="bilinear")
    if (height, width) != resized:
        images = functional.pad(images, (0, width - resized[1], 0, height - resized[0]))
    features = model.backbone(images)
    features = {"0": features} if isinstance(features, Tensor) else features
    if isinstance(model, SSD):
        found = one_stage.by_class(model, image, features)
    elif isinstance(model, RetinaNet | FCOS):
        found = one_stage.by_level(model, image, features)
    else:
        found = two_stage.by_region(model, image, features)
    return _as_returned(found, resized, size)


def _as_returned(found: Detections, resized: Size, size: Size) -> Detections:
    """In the pixels of the input, and with the unused rows blank."""
    down, across = (torch.full((1,), new).float() / old for new, old in zip(size, resized, strict=True))
    found["boxes"] = found["boxes"] * torch.cat([across, down] * 2)
    if "keypoints" in found:
        found["keypoints"] = found["keypoints"] * torch.cat([across, down, torch.ones(1)])
    is_used = found["scores"] > OUT
    found = {
        name: torch.where(is_used[(..., *[None] * (rows.dim() - 2))], rows, blank(name))
        for name, rows in found.items()
    }
    if "masks" in found:
        found["masks"] = pasted(found["masks"], found["boxes"], size)
    return found


def blank(output: str) -> int:
    """What fills an unused row."""
    return NO_LABEL if output == "labels" else 0
