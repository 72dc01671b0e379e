"""Masks and boxes, moved as their images are."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.conversion.data.labels.meaning.framing import Axis
from pipeline.conversion.data.labels.meaning.values import shown
from pipeline.conversion.data.records import SampleError
from pipeline.core.labels import UNSCORED
from pipeline.runtime.media import pillow, unreadable

Frame = tuple[Axis, Axis]

_CLASS_KEYS = ("labels", "label", "category", "categories", "category_id")
_BOX_FORMS = "Give `boxes` as x1, y1, x2, y2 or `bbox` as x, y, width, height, in pixels, with `labels`."
_OVERHANG = 1.05  # a box may reach this far beyond its image, as drawn boxes do


def mask_in(label: Any) -> np.ndarray:
    """A palette image holds the classes, and not their colours."""
    if isinstance(label, Path | bytes):
        try:
            with pillow().open(io.BytesIO(label) if isinstance(label, bytes) else label) as image:
                if image.format == "JPEG":
                    raise SampleError("its mask is a JPEG, which blurs the classes", "Save it as PNG.")
                label = np.asarray(pillow("ImageOps").exif_transpose(image))
        except (OSError, ValueError, SyntaxError, pillow().DecompressionBombError) as error:
            broken = unreadable(label, error)
            raise SampleError(f"of its mask, {broken.cause}", broken.remedy) from None
    remedy = "Give a class for each pixel, as an array or as a grey or palette PNG."
    try:
        mask = np.asarray(label)
    except ValueError:
        raise SampleError("its mask has rows of unequal lengths", remedy) from None
    if mask.ndim == 3 and len(mask) == 1:
        mask = mask[0]
    elif mask.ndim == 3 and mask.shape[2] <= 4 and (mask[..., :3] == mask[..., :1]).all():
        mask = mask[..., 0]
    if mask.ndim != 2 or mask.dtype.kind not in "biuf" or (mask.dtype.kind == "f" and (mask % 1 != 0).any()):
        raise SampleError(f"its label, of shape {list(mask.shape)}, is no mask of classes", remedy)
    return mask.astype(np.int32)


def moved_mask(mask: np.ndarray, frame: Frame) -> np.ndarray:
    down, across = frame
    if abs(mask.shape[0] * across.own - mask.shape[1] * down.own) > max(down.own, across.own):
        raise SampleError(
            f"its image is {down.own} by {across.own}, and its mask {mask.shape[0]} by {mask.shape[1]}",
            "Give each image the mask that covers it.",
        )
    rows, columns = down.sources(mask.shape[0]), across.sources(mask.shape[1])
    return np.where((rows >= 0)[:, None] & (columns >= 0), mask[rows][:, columns], UNSCORED)


def are_boxes(label: Any) -> bool:
    first = label[0] if isinstance(label, list) and label else label
    return isinstance(first, Mapping) and not first.keys().isdisjoint(("boxes", "bbox"))


def boxes_in(label: Any) -> tuple[np.ndarray, list[Any]]:
    """The corners of each box, and its class."""
    try:
        if not are_boxes(label):
            rows = np.asarray(label, np.float64)
            if rows.size and rows.shape[-1] != 5:
                raise ValueError
            return rows.reshape(-1, 5)[:, :4], rows.reshape(-1, 5)[:, 4].tolist()
        if isinstance(label, list):
            each = [boxes_in(one) for one in label]
            return np.concatenate([one[0] for one in each]), [name for one in each for name in one[1]]
        corners = np.array(label.get("boxes", label.get("bbox")), np.float64).reshape(-1, 4)
        if "boxes" not in label:
            corners[:, 2:] += corners[:, :2]
        classes = np.ravel(label[next(key for key in _CLASS_KEYS if key in label)]).tolist()
        if len(classes) != len(corners):
            raise ValueError
        return corners, classes
    except (ValueError, TypeError, StopIteration):
        raise SampleError(f"its label {shown(label)} is not boxes with a class each", _BOX_FORMS) from None


def moved_boxes(label: Any, position: Callable[[Any], int | None], frame: Frame | None) -> np.ndarray:
    """Without those that the crop leaves out."""
    corners, names = boxes_in(label)
    classes = np.array([UNSCORED if (at := position(name)) is None else at for name in names])
    if not np.isfinite(corners).all() or (corners[:, 2:] < corners[:, :2]).any():
        raise SampleError("one of its boxes ends before it starts", _BOX_FORMS)
    if frame and len(corners):
        down, across = frame
        if corners.max() <= 1 or (corners[:, 2:] > np.array([across.own, down.own]) * _OVERHANG + 1).any():
            cause = f"its boxes {shown(corners)} do not fit an image {across.own} wide and {down.own} high"
            raise SampleError(cause, _BOX_FORMS)
        corners[:, 0::2], corners[:, 1::2] = across.moved(corners[:, 0::2]), down.moved(corners[:, 1::2])
    kept = (corners[:, 2:] > corners[:, :2]).all(axis=1) & (classes != UNSCORED)
    return np.column_stack([corners, classes])[kept].astype(np.float32)
