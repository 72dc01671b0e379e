"""SSD, RetinaNet and FCOS, from their features to their detections."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.fcos import FCOS
from torchvision.models.detection.image_list import ImageList

from pipeline.conversion.checkpoint.detection.torchvision.boxes import (
    Detections,
    best,
    class_of,
    decoded,
    only,
    picked,
    rows_at,
)
from pipeline.conversion.checkpoint.detection.torchvision.loops import greedy_nms


def by_class(model: Any, image: ImageList, features: dict[str, Tensor]) -> Detections:
    """SSD takes the best candidates of each class."""
    levels = list(features.values())
    head, [anchors] = model.head(levels), model.anchor_generator(image, levels)
    boxes = decoded(model, head["bbox_regression"], anchors, image.image_sizes[0])
    scores, places = best(head["cls_logits"].softmax(-1)[..., 1:].transpose(1, 2), model.topk_candidates)
    boxes, scores = rows_at(boxes, places), only(scores, scores > model.score_thresh)
    picks, tops = greedy_nms(boxes, scores, model.nms_thresh, model.detections_per_img)
    return {"boxes": picked(boxes, picks), "scores": tops, "labels": class_of(picks, scores)}


def by_level(model: Any, image: ImageList, features: dict[str, Tensor]) -> Detections:
    """RetinaNet and FCOS take the best candidates of each level."""
    levels = list(features.values())
    head, [anchors] = model.head(levels), model.anchor_generator(image, levels)
    chances = head["cls_logits"].sigmoid()
    if isinstance(model, FCOS):
        chances = (chances * head["bbox_ctrness"].sigmoid()).sqrt()
    cells, classes = [level.shape[2] * level.shape[3] for level in levels], chances.shape[2]
    first, found = 0, []
    for level in chances.split([count * (chances.shape[1] // sum(cells)) for count in cells], 1):
        scores, places = best(level.flatten(1), model.topk_candidates)
        found.append((scores, places + first * classes))
        first += level.shape[1]
    scores, places = (torch.cat(parts, 1)[:, None] for parts in zip(*found, strict=True))
    places, labels = places // classes, places % classes
    codes = rows_at(head["bbox_regression"], places)
    boxes = decoded(model, codes, picked(anchors, places), image.image_sizes[0])
    scores = only(scores, scores > model.score_thresh)
    picks, tops = greedy_nms(boxes, scores, model.nms_thresh, model.detections_per_img, labels)
    return {"boxes": picked(boxes, picks), "scores": tops, "labels": picked(labels[..., None], picks)[..., 0]}
