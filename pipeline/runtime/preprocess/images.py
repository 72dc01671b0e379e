"""Images to pixel arrays, as timm's and torchvision's evaluation transforms make them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import SampleError, import_extra
from pipeline.core.signature import DimRange
from pipeline.runtime.media import CHANNEL_COUNTS, from_pixels, pillow, read_image
from pipeline.runtime.preprocess.conforming import as_array, for_inputs
from pipeline.runtime.preprocess.image_sizes import clamped, size_within
from pipeline.runtime.preprocess.layout import Layout, shown_inputs
from pipeline.runtime.preprocess.raw import Asked, RawKind, is_media
from pipeline.runtime.preprocess.settings import ImageSettings
from pipeline.runtime.preprocess.stacking import Padding

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MADE_UP_SIDE = 256
_TIMM_CROP_PCT = 0.875  # its default, which older releases give only as `resize`


@dataclass
class _TakesImages:
    layout: Layout
    takes: RawKind = field(default="images", init=False)

    def __post_init__(self) -> None:
        self._spec = self.layout.signature.inputs[0]

    def is_raw(self, value: Any) -> bool:
        """Bytes of pixels are raw too: cast to float as they are, they would skip normalization."""
        if str(getattr(value, "dtype", "")).endswith("uint8"):
            return self._spec.dtype != "uint8"
        return is_media(value)

    def padding(self) -> Padding:
        """Only a mask tells a model where an image ends."""
        is_masked = any(spec.name == "pixel_mask" for spec in self.layout.signature.inputs)
        return Padding({self._spec.name: 0, "pixel_mask": 0} if is_masked else {})

    def _ranges(self, axes: tuple[int, int]) -> list[DimRange]:
        return [self.layout.axis_range(self._spec, axis) for axis in axes]


@dataclass
class ImagePreprocessor(_TakesImages):
    """Resize, crop the centre, scale to 0-1 and normalize."""

    settings: ImageSettings

    def encode(self, value: Any, asked: Asked | None = None) -> Arrays:
        channels, axes = self._form()
        image = _decoded(value, _MODES.get(channels, "RGB"))
        return self._inputs(np.atleast_3d(self._resized(image, *self._size(image, axes))), self.layout)

    def made_up(self, sizes: Mapping[str, int], generator: np.random.Generator) -> Arrays:
        channels, axes = self._form()
        height, width = (self._spec.shape_with(sizes)[axis] for axis in axes)
        return self._inputs(_picture(height, width, channels, generator), self.layout.of_inputs(()))

    def _form(self) -> tuple[int, tuple[int, int]]:
        """The number of channels, and the axes of the height and the width."""
        shape = self._spec.shape
        if len(shape) != 4:
            inputs = shown_inputs(self.layout.signature)
            raise SampleError(
                f"the model takes {inputs}", "An image's input is [batch, channels, height, width]."
            )
        channels_last = shape[3] in CHANNEL_COUNTS and shape[1] not in CHANNEL_COUNTS
        channels = shape[3 if channels_last else 1]
        return channels if isinstance(channels, int) else 3, (1, 2) if channels_last else (2, 3)

    def _inputs(self, pixels: np.ndarray, layout: Layout) -> Arrays:
        if np.dtype(self._spec.dtype).kind == "f":
            pixels = self._normalized(pixels).astype(self._spec.dtype)
        channels_last = self._form()[1] == (1, 2)
        return for_inputs({"pixels": (pixels if channels_last else pixels.transpose(2, 0, 1))[None]}, layout)

    def _size(self, image: Any, axes: tuple[int, int]) -> list[int]:
        ranges = self._ranges(axes)
        if self.settings.any_size:
            return size_within((image.height, image.width), ranges)
        return clamped(self.settings.size or [allowed.opt for allowed in ranges], ranges)

    def _resized(self, image: Any, height: int, width: int) -> np.ndarray:
        method = pillow().Resampling[(self.settings.interpolation or "bilinear").upper()]
        crop_pct = self.settings.crop_pct or (self.settings.resize and _TIMM_CROP_PCT)
        if not crop_pct:
            return np.asarray(image.resize((width, height), method))
        resized = self._size_before_crop(image, width, height, crop_pct)
        # A side that is too short is padded, with the odd pixel at its end.
        left, top = (
            round((have - want) / 2) if have >= want else -((want - have) // 2)
            for have, want in zip(resized, (width, height), strict=True)
        )
        if resized[0] * resized[1] > 100 * height * width:  # A sliver would be blown up to gigabytes.
            scale = image.width / resized[0], image.height / resized[1]
            box = (left * scale[0], top * scale[1], (left + width) * scale[0], (top + height) * scale[1])
            return np.asarray(image.resize((width, height), method, box))
        means = (self.settings.crop_mode == "border" and self.settings.mean) or (0,)
        fill = tuple(round(255 * mean) for mean in np.resize(means, len(image.getbands())))
        canvas = pillow().new(image.mode, (width, height), fill)
        canvas.paste(image.resize(resized, method), (-left, -top))
        return np.asarray(canvas)

    def _size_before_crop(self, image: Any, width: int, height: int, crop_pct: float) -> list[int]:
        """The width and height, rounded as timm rounds them."""
        mode = self.settings.crop_mode
        target = [math.floor(side / crop_pct) for side in (width, height)]
        if mode == "squash":
            return target
        if mode != "border" and target[0] == target[1]:
            return [side * target[0] // min(image.size) for side in image.size]
        ratio = (max if mode == "border" else min)(image.width / target[0], image.height / target[1])
        return [max(round(side / ratio), 1) for side in image.size]

    def _normalized(self, pixels: np.ndarray) -> np.ndarray:
        mean = np.array(self.settings.mean or [0], np.float32)
        std = np.array(self.settings.std or [1], np.float32)
        if not {mean.size, std.size} <= {1, pixels.shape[2]}:
            raise SampleError(
                f"the model's images have {pixels.shape[2]} channels, "
                f"and `preprocess` has {mean.size} numbers for mean and {std.size} for std",
                "Give one for each channel.",
            )
        return (pixels.astype(np.float32) / 255 - mean) / std


@dataclass
class ImageProcessor(_TakesImages):
    """A transformers model's own image processor."""

    folder: Path
    backend: str | None = None

    @cached_property
    def _processor(self) -> Any:
        transformers = import_extra("transformers", "hub", "Preprocessing this model's images")
        options = {"backend": self.backend} if self.backend else {}
        return transformers.AutoImageProcessor.from_pretrained(
            self.folder, trust_remote_code=False, **options
        )

    def encode(self, value: Any, asked: Asked | None = None) -> Arrays:
        image = _decoded(value, "L" if self._spec.shape[1:2] == (1,) else "RGB")
        return for_inputs(self._products(image), self.layout)

    def made_up(self, sizes: Mapping[str, int], generator: np.random.Generator) -> Arrays:
        height, width = self._spec.shape_with(sizes)[2:] if self._has_range else [_MADE_UP_SIDE] * 2
        image = from_pixels(_picture(height, width, 1 if self._spec.shape[1:2] == (1,) else 3, generator))
        products = self._at_size(image, height, width) if self._has_range else self._products(image)
        return for_inputs(products, self.layout.of_inputs(products))

    @property
    def _has_range(self) -> bool:
        return len(self._spec.shape) == 4 and any(isinstance(axis, str) for axis in self._spec.shape[2:])

    @cached_property
    def _keeps_proportions(self) -> bool:
        images = (pillow().new("RGB", size) for size in ((64, 96), (96, 64)))
        return len({self._size_of(self._processor(images=each, return_tensors="np")) for each in images}) > 1

    def _products(self, image: Any) -> Any:
        """A processor that gives every image one size would leave the rest of the range untried."""
        if not self._has_range:
            return self._processor(images=image, return_tensors="np")
        ranges = self._ranges((2, 3))
        if not self._keeps_proportions:
            return self._at_size(image, *size_within((image.height, image.width), ranges))
        products = self._processor(images=image, return_tensors="np")
        own = self._size_of(products)
        return products if tuple(size := size_within(own, ranges)) == own else self._at_size(image, *size)

    def _at_size(self, image: Any, height: int, width: int) -> Any:
        method = getattr(self._processor, "resample", None)
        resized = image.resize((width, height), method if isinstance(method, int) else None)
        return self._processor(images=resized, do_resize=False, do_center_crop=False, return_tensors="np")

    @staticmethod
    def _size_of(products: Any) -> tuple[int, ...]:
        return tuple(products["pixel_values"].shape[-2:])


def _picture(height: int, width: int, channels: int, generator: np.random.Generator) -> np.ndarray:
    """Patches of every size, of any brightness and contrast: to a model, plain noise looks all alike."""
    picture = np.full((height, width, channels), generator.uniform(0.1, 0.9))
    for cells in (1, 3, 8, 24, max(height, width)):
        patches = generator.normal(0, generator.uniform(0.02, 0.25), (cells, cells, channels))
        picture += patches[np.arange(height) * cells // height][:, np.arange(width) * cells // width]
    return (255 * picture.clip(0, 1)).round().astype(np.uint8)


def _decoded(value: Any, mode: str) -> Any:
    return read_image(value if is_media(value) else as_array(value), mode)
