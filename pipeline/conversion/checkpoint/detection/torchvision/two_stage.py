"""Faster, Mask and Keypoint R-CNN, from their features to their detections."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList

from pipeline.conversion.checkpoint.detection.torchvision.boxes import (
    Detections,
    best,
    class_of,
    decoded,
    has_sides_of,
    only,
    picked,
    rows_at,
)
from pipeline.conversion.checkpoint.detection.torchvision.loops import OUT, greedy_nms
from pipeline.conversion.checkpoint.detection.torchvision.pixels import keypoints_in
from pipeline.conversion.checkpoint.detection.torchvision.pooling import pooled

_LEAST_SIDE = 1e-2  # RoIHeads has no setting for it


def by_region(model: Any, image: ImageList, features: dict[str, Tensor]) -> Detections:
    """The masks are still of the head's size."""
    heads, size = model.roi_heads, image.image_sizes[0]
    regions, is_real = _proposals(model.rpn, image, list(features.values()))
    logits, codes = heads.box_predictor(heads.box_head(pooled(heads.box_roi_pool, features, regions, size)))
    count, classes = regions.shape[1], logits.shape[1]
    scores = logits.softmax(-1).reshape(-1, count, classes)[..., 1:].transpose(1, 2)
    boxes = decoded(
        heads, codes.reshape(-1, count, classes, 4)[:, :, 1:].transpose(1, 2), regions[:, None], size
    )
    scores = only(scores, is_real[:, None] & (scores > heads.score_thresh) & has_sides_of(boxes, _LEAST_SIDE))
    picks, tops = greedy_nms(boxes, scores, heads.nms_thresh, heads.detections_per_img)
    boxes, labels = picked(boxes, picks), class_of(picks, scores)
    found = {"boxes": boxes, "scores": tops, "labels": labels}
    if heads.has_mask():
        masks = heads.mask_predictor(heads.mask_head(pooled(heads.mask_roi_pool, features, boxes, size)))
        own = rows_at(masks.flatten(2), labels.flatten()).sigmoid()
        found["masks"] = own.reshape(*labels.shape, *masks.shape[2:])
    if heads.has_keypoint():
        inside = pooled(heads.keypoint_roi_pool, features, boxes, size)
        maps = heads.keypoint_predictor(heads.keypoint_head(inside))
        maps = maps.reshape(*labels.shape, *maps.shape[1:])
        found["keypoints"], found["keypoints_scores"] = keypoints_in(maps, boxes, size)
    return found


def _proposals(rpn: Any, image: ImageList, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A fixed number of regions for each image, and which of them the network really proposes."""
    objectness, codes = rpn.head(levels)
    [anchors] = rpn.anchor_generator(image, levels)
    logits = [level.permute(0, 2, 3, 1).flatten(1) for level in objectness]
    codes = torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in codes], 1).unflatten(1, (-1, 4))
    width = min(rpn.pre_nms_top_n(), max(level.shape[1] for level in logits))
    first, total, found = 0, 0, []
    for level in logits:
        tops, places = best(level, width)
        spare = (0, width - tops.shape[1])
        found.append(
            (functional.pad(tops.sigmoid(), spare, value=OUT), functional.pad(places + first, spare))
        )
        first, total = first + level.shape[1], total + tops.shape[1]
    scores, places = (torch.stack(parts, 1) for parts in zip(*found, strict=True))
    boxes = decoded(rpn, rows_at(codes, places), picked(anchors, places), image.image_sizes[0])
    scores = only(scores, (scores >= rpn.score_thresh) & has_sides_of(boxes, rpn.min_size))
    picks, tops = greedy_nms(boxes, scores, rpn.nms_thresh, min(rpn.post_nms_top_n(), total))
    return picked(boxes, picks), tops > OUT
