"""One image, in any of Pillow's modes, brought to 8-bit pixels of a given side and number of channels."""

from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from ..errors import DataError
from .limits import MOST_PIXELS
from .value_ranges import as_bytes, value_range

MNIST_SIDE, PADDED_SIDE = 28, 32
_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("JPEG", "PNG")  # tried first


def opened(file: BinaryIO) -> Image.Image:
    """Reads the header alone."""
    Image.init()
    image = Image.open(file, formats=[*_FORMATS, *(name for name in Image.ID if name != "EPS")])  # EPS runs Ghostscript
    if image.width * image.height > MOST_PIXELS:
        raise DataError(f"it has {image.width}×{image.height} pixels, and the limit is {MOST_PIXELS:,}")
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise DataError("it is a stack of pages, of which all but one would be lost; save them as files or an array")
    return image


def channels_of(image: Image.Image) -> int:
    """1 for a grey mode or a palette image that shows only greys, and 3 for any other."""
    if image.mode in ("P", "PA"):
        return 1 if np.ptp(np.asarray(image.convert("RGBA"))[..., :3], axis=2).max() == 0 else 3
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def from_pixels(pixels: np.ndarray) -> Image.Image:
    """From uint8 [C, H, W]."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def to_pixels(image: Image.Image, channels: int, size: tuple[int, int], pads: bool) -> np.ndarray:
    """uint8 [channels, *size]: upright, on white where it is transparent, padded if asked, cropped and resized."""
    ImageOps.exif_transpose(image, in_place=True)
    image = _converted(_eight_bit(image), _MODE_OF_CHANNELS[channels])
    if pads:
        image = ImageOps.expand(image, (PADDED_SIDE - MNIST_SIDE) // 2)
    height, width = size
    if image.size == (width, height):
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    wide = max(1, min(image.width, round(image.height * width / height)))
    high = max(1, min(image.height, round(image.width * height / width)))
    left, top = (image.width - wide) // 2, (image.height - high) // 2
    square = image.crop((left, top, left + wide, top + high))
    # Band by band, because Pillow would take a fourth one for alpha and weigh the others by it.
    parts = square.split() if channels == 4 else [square]
    return np.dstack([np.asarray(part.resize((width, height), Image.Resampling.BICUBIC)) for part in parts]).transpose(
        2, 0, 1
    )


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip these modes at 255."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode != "F" and not 0 <= values.min() <= values.max() < 2**16:
        raise DataError(f"its integer pixels span [{values.min()}, {values.max()}], which 16 bits cannot hold")
    # A TIFF's floats and signed integers have no range of their own. Pillow also opens a 16-bit PGM as "I".
    like_array = image.mode == "F" or (image.mode, image.format) == ("I", "TIFF")
    grey = as_bytes(values, *(value_range(values[None]) if like_array else (0, 2**16 - 1)))
    if (clear := image.info.get("transparency")) is None:
        return Image.fromarray(grey)
    return Image.fromarray(np.dstack([grey, np.where(values == clear, 0, 255).astype(np.uint8)]))


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if mode != "RGBA" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
