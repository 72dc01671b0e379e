"""Masks and keypoints, for which torchvision resizes a small map to each box.

A resize is linear along each axis. As two matrix products it has the image's size, whatever the box's.
"""

import torch
from torch import Tensor

from pipeline.conversion.checkpoint.detection.torchvision.boxes import Size, picked
from pipeline.conversion.checkpoint.detection.torchvision.loops import row_peaks

_CUBIC = -0.75  # PyTorch's bicubic kernel
_CUBIC_REACH = 2


def pasted(masks: Tensor, boxes: Tensor, size: Size) -> Tensor:
    """From [batch, box, side, side] to [batch, box, 1, height, width]."""
    x1, y1, x2, y2 = boxes[..., None, None].unbind(2)
    side = masks.shape[-1]
    return (_pasting(y1, y2, side, size[0]) @ masks @ _pasting(x1, x2, side, size[1]).mT)[:, :, None]


def _pasting(start: Tensor, end: Tensor, side: int, pixels: int) -> Tensor:
    """[pixel, cell]. torchvision gives the mask a border of zeros, and widens the box to match."""
    framed = side + 2
    middle, half = (end + start) * 0.5, (end - start) * 0.5 * (framed / side)
    first, last = (middle - half).long().float(), (middle + half).long().float()
    pixel = torch.arange(pixels, dtype=torch.float32)[:, None]
    at = (pixel - first + 0.5) * (framed / (last - first + 1)) - 0.5
    at = torch.where((pixel >= first) & (pixel <= last), at, 0)
    return (1 - (at - torch.arange(1, side + 1, dtype=torch.float32)).abs()).relu()


def keypoints_in(maps: Tensor, boxes: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """The place and the height of each map's peak, at its box's size. `maps` is [batch, box, point, y, x]."""
    x1, y1, x2, y2 = boxes[..., None].unbind(2)
    width, height = (x2 - x1).clamp(min=1), (y2 - y1).clamp(min=1)
    cells = [torch.arange(-_CUBIC_REACH, side + _CUBIC_REACH) for side in maps.shape[3:]]
    for axis, own in enumerate(cells, 3):
        maps = maps.index_select(axis, own.clamp(0, maps.shape[axis] - 1))
    rows = _enlarging(height.ceil(), cells[0], size[0])
    columns = _enlarging(width.ceil(), cells[1], size[1]).mT
    y = row_peaks(rows[:, :, None], maps, columns[:, :, None]).argmax(-1)
    firsts = torch.arange(y.shape[0] * y.shape[1]).reshape(*y.shape[:2], 1) * size[0]
    scores, x = ((picked(rows, y + firsts)[..., None] * maps).sum(-2) @ columns).max(-1)
    across, down = _position(x, width) + x1, _position(y, height) + y1
    return torch.stack([across, down, torch.ones_like(down)], -1), scores


def _position(pixel: Tensor, length: Tensor) -> Tensor:
    return (torch.minimum(pixel.float(), length.ceil() - 1) + 0.5) * (length / length.ceil())


def _enlarging(length: Tensor, cells: Tensor, pixels: int) -> Tensor:
    """[pixel, cell] of a bicubic resize to `length`. The pixels beyond it repeat the last."""
    pixel = torch.minimum(torch.arange(pixels, dtype=torch.float32), length - 1)
    at = (pixel + 0.5) * ((cells.shape[0] - 2 * _CUBIC_REACH) / length) - 0.5
    gap = (at[..., None] - cells.float()).abs().clamp(max=_CUBIC_REACH)
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    return torch.where(gap <= 1, near, (((gap - 5) * gap + 8) * gap - 4) * _CUBIC)
