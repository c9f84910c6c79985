"""Pixel scales, and the recipe that turns an image file into 8-bit pixels."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageOps

from guard.errors import DataError, unknown

ImageSource = bytes | str | os.PathLike[str]
MOST_PIXELS = 64_000_000
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Scale:
    """A model takes (level - mean) / spread for each 8-bit level. Three means stand for three channels."""

    mean: tuple[float, ...]
    spread: tuple[float, ...]
    bgr: bool = False

    def from_levels(self, levels: np.ndarray) -> np.ndarray:
        ordered = levels[..., ::-1] if self.bgr else levels
        return (ordered.astype(np.float32) - np.array(self.mean, np.float32)) / np.array(self.spread, np.float32)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return float(self.from_levels(np.zeros(1)).min()), float(self.from_levels(np.full(1, 255)).max())


SCALES = {
    "0-1": Scale((0,), (255,)),
    "0-255": Scale((0,), (1,)),
    "-1-1": Scale((127.5,), (127.5,)),
    "imagenet": Scale((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": Scale((103.939, 116.779, 123.68), (1, 1, 1), bgr=True),
}


def scale_named(name: str) -> Scale:
    if name not in SCALES:
        raise unknown("pixel scale", str(name), [*SCALES, "none"])
    return SCALES[name]


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = f"it is none of {', '.join(FORMATS)}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DataError(f"Cannot read {'the image' if isinstance(source, bytes) else source}: {cause}.") from error


def pixel_count(source: ImageSource) -> int:
    """From the header alone."""
    with _opened(source) as image:
        return image.width * image.height


def decode_image(source: ImageSource, shape: tuple[int, ...] | None) -> np.ndarray:
    """8-bit pixels of shape (height, width, channels): upright, converted and resized. No shape keeps the size."""
    with _opened(source) as opened:
        if opened.width * opened.height > MOST_PIXELS:
            raise ValueError(f"it has {opened.width}x{opened.height} pixels, and the limit is {MOST_PIXELS:,}")
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit gray at 255.
        image = Image.fromarray(np.rint(np.clip(np.asarray(image), 0, 65535) / 257).astype(np.uint8))
    height, width, channels = shape or (image.height, image.width, 3)
    resized = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(height, width, channels)
