"""The steps that all the detectors share, on tensors whose first axis is the batch."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.fcos import FCOS

from pipeline.conversion.checkpoint.detection.torchvision.loops import OUT

Size = tuple[int, int]  # height and width
Detections = dict[str, Tensor]


def decoded(owner: Any, codes: Tensor, anchors: Tensor, size: Size) -> Tensor:
    """The boxes that the owner's coder makes of `codes`, clipped to the image."""
    decode = owner.box_coder.decode if isinstance(owner, FCOS) else owner.box_coder.decode_single
    boxes = decode(codes.reshape(-1, 4), anchors.expand_as(codes).reshape(-1, 4)).reshape(codes.shape)
    height, width = size
    return torch.minimum(boxes.clamp(min=0), torch.tensor([width, height] * 2, dtype=torch.float32))


def has_sides_of(boxes: Tensor, least: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= least


def only(scores: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(allowed, scores, OUT)


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return scores.topk(min(count, scores.shape[-1]))


def rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """From [batch, row, column], each image's rows at its own `places`."""
    firsts = torch.arange(rows.shape[0]) * rows.shape[1]
    return picked(rows, places + firsts.reshape(-1, *[1] * (places.dim() - 1)))


def picked(rows: Tensor, places: Tensor) -> Tensor:
    """`places` count over all the axes but the last."""
    return torch.nn.functional.embedding(places, rows.flatten(0, -2))


def class_of(picks: Tensor, scores: Tensor) -> Tensor:
    """For `scores` of [batch, class, candidate] that lack the background."""
    return picks // scores.shape[2] % scores.shape[1] + 1
