"""Reading images and recordings, in the same way for validation and for a release's caller."""

import io
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pipeline.core.errors import SampleError, import_extra

CHANNEL_COUNTS = (1, 3, 4)

# libsndfile reads what is left of a cut-off WAV file, and only notes this in its log.
_CUT_OFF = re.compile(r"^data *: (\d+) \(should be \d+\)", re.MULTILINE)
_UNKNOWN_LENGTH = 0x7F000000  # programs that write to a pipe declare this many bytes or more


def pillow(module: str = "Image") -> ModuleType:
    return import_extra(f"PIL.{module}", "hub", "Reading images")


def read_image(value: Any, mode: str) -> Any:
    """An upright PIL image in `mode`, from a file, its bytes, an array of pixels or an image."""
    if hasattr(value, "getbands"):
        return _converted(pillow("ImageOps").exif_transpose(value), mode)
    if not isinstance(value, Path | bytes):
        return _converted(from_pixels(value), mode)
    try:
        with pillow().open(io.BytesIO(value) if isinstance(value, bytes) else value) as image:
            return _converted(pillow("ImageOps").exif_transpose(image), mode)
    except pillow().DecompressionBombError as error:
        raise SampleError(str(error), "Scale the image down.") from None
    except FileNotFoundError:
        raise SampleError(f"there is no file {value!s}", "Give a path that every worker can read.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise unreadable(value, error) from None


def from_pixels(pixels: np.ndarray) -> Any:
    if pixels.ndim == 3 and pixels.shape[0] in CHANNEL_COUNTS and pixels.shape[2] not in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS)):
        raise SampleError(
            f"its bytes have shape {list(pixels.shape)}, which is not one image",
            "Give [height, width] or [height, width, channels].",
        )
    return pillow().fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _converted(image: Any, mode: str) -> Any:
    if image.mode.startswith("I;16"):
        # Pillow would clip 16 bits to 255, which turns the picture white.
        image = pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise SampleError(
            "its pixels are 32-bit, with no known range", "Save it with 8 or 16 bits, or as an array."
        )
    return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


def read_recording(value: Path | bytes, rate: int, max_seconds: int | None = None) -> np.ndarray:
    """Mono at this rate, from a file or its bytes."""
    soundfile = import_extra("soundfile", "hub", "Reading audio")
    try:
        with soundfile.SoundFile(io.BytesIO(value) if isinstance(value, bytes) else value) as sound:
            if (short := _CUT_OFF.search(sound.extra_info)) and int(short[1]) < _UNKNOWN_LENGTH:
                raise unreadable(value, EOFError("it is shorter than its header says"))
            own_rate = sound.samplerate
            wave = sound.read(max_seconds * own_rate if max_seconds else -1, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise unreadable(value, error) from None
    return resampled(wave.mean(axis=1), own_rate, rate)


def resampled(wave: np.ndarray, own_rate: int, rate: int) -> np.ndarray:
    if own_rate != rate:
        wave = import_extra("soxr", "hub", "Resampling audio").resample(wave, own_rate, rate)
    if not wave.size:
        raise SampleError("the recording has no sound", "Remove it.")
    return wave


def unreadable(content: Path | bytes, error: Exception) -> SampleError:
    detail = str(error)
    if isinstance(content, Path):
        detail = detail.replace(str(content), content.name)
        with content.open("rb") as stream:
            content = stream.read(64)
    if not content:
        return SampleError("the file is empty", "Upload it again, or remove it.")
    if content.startswith(b"version https://git-lfs"):
        return SampleError(
            "the file is a Git LFS pointer, not the data", "Run git lfs pull, and copy it again."
        )
    return SampleError(
        f"the file is cut off, corrupt or not what its name says ({detail[:200]})",
        "Save it again, or remove it.",
    )
