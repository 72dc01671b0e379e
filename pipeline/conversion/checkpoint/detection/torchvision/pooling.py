"""MultiScaleRoIAlign as look-ups in one table of all the levels, so that no size depends on the boxes."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import roi_align
from torchvision.ops.poolers import LevelMapper

from pipeline.conversion.checkpoint.detection.torchvision.boxes import Size, picked


def pooled(pool: Any, features: dict[str, Tensor], boxes: Tensor, size: Size) -> Tensor:
    """What `pool` gives for `boxes` of [batch, box, 4]: a row for each box of each image."""
    levels = [level for name, level in features.items() if name in pool.featmap_names]
    scales = pool.scales or [2.0 ** round(math.log2(level.shape[2] / size[0])) for level in levels]
    finest, coarsest = (int(-math.log2(scale)) for scale in (scales[0], scales[-1]))
    mapper = pool.map_levels or LevelMapper(finest, coarsest, pool.canonical_scale, pool.canonical_level)
    images = torch.arange(boxes.shape[0])[:, None].expand(boxes.shape[:2]).flatten()
    boxes = boxes.flatten(0, 1)
    chosen = mapper([boxes]) if len(levels) > 1 else torch.zeros_like(images)
    aligned = _looked_up if pool.sampling_ratio > 0 else _at_every_level
    return aligned(pool, levels, scales, boxes, images, chosen)


def _looked_up(
    pool: Any, levels: list[Tensor], scales: list[float], boxes: Tensor, images: Tensor, chosen: Tensor
) -> Tensor:
    table = torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2)
    firsts = itertools.accumulate((level.shape[2] * level.shape[3] for level in levels), initial=0)
    layouts = torch.tensor([[first, *level.shape[2:]] for level, first in zip(levels, firsts, strict=False)])
    first, height, width = picked(layouts, chosen)[:, None, None].unbind(-1)
    x1, y1, x2, y2 = (boxes * picked(torch.tensor(scales)[:, None], chosen))[:, None, None].unbind(-1)
    rows, row_weights = _taps(y1, y2, height, pool.output_size[0], pool.sampling_ratio)
    columns, column_weights = _taps(x1, x2, width, pool.output_size[1], pool.sampling_ratio)
    rows = rows * width + first + images[:, None, None] * table.shape[1]
    places = (rows[:, :, None, :, None] + columns[:, None, :, None, :]).flatten(1, 2)
    weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]).flatten(1, 2)
    table = table.flatten(0, 1)
    # One tap at a time, since each is as large as the result.
    first_term, *terms = (
        picked(table, place) * weight
        for place, weight in zip(places.unbind(1), weights[..., None].unbind(1), strict=True)
    )
    return sum(terms, first_term).permute(0, 3, 1, 2)


def _taps(start: Tensor, end: Tensor, pixels: Tensor, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each bin averages and their weights, as [box, tap, bin]."""
    steps = torch.tensor(
        [[bin + (sample + 0.5) / samples for bin in range(bins)] for sample in range(samples)]
    )
    at, extent = start + steps * ((end - start).clamp(min=1) / bins), pixels.float()
    share = (at <= extent).float() / samples  # the boxes are clipped, so none starts before the image
    at = torch.minimum(at, extent - 1)
    low = at.floor()
    high, beyond = torch.minimum(low + 1, extent - 1), at - low
    return torch.cat([low, high], 1).long(), torch.cat([(1 - beyond) * share, beyond * share], 1)


def _at_every_level(
    pool: Any, levels: list[Tensor], scales: list[float], boxes: Tensor, images: Tensor, chosen: Tensor
) -> Tensor:
    """With no sampling ratio, the number of taps depends on the box, which takes the operator itself."""
    regions = torch.cat([images[:, None].float(), boxes], 1)
    first_term, *terms = (
        roi_align(level, regions, pool.output_size, scale, 0) * (chosen == index)[:, None, None, None]
        for index, (level, scale) in enumerate(zip(levels, scales, strict=True))
    )
    return sum(terms, first_term)
