"""One image's numbers, before the range of its set is known."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from .conversions import fitted, from_array, from_pixels, upright
from .value_ranges import BYTES, WORDS, Span, as_bytes


class Raster(NamedTuple):
    """Pixel values of any type, with what their file says of them."""

    values: np.ndarray  # [C, H, W], with C of 1, 3 or 4
    alpha: np.ndarray | None = None  # [H, W], over the whole range of its own type
    from_file: bool = True  # a file's fourth band in `values` is not alpha, and an array's may be
    white_is_zero: bool = False
    orientation: int = 1  # as in EXIF


Decoded = Raster | Image.Image  # the latter is upright and has 8 bits a band


class Header(NamedTuple):
    """An image that has been looked at, and not yet decoded."""

    shape: tuple[int, ...]  # [C, H, W], with the channels that it would be loaded with
    dtype: np.dtype
    decode: Callable[[], Decoded]


def as_raster(decoded: Decoded) -> Raster:
    if isinstance(decoded, Raster):
        return decoded
    is_grey = Image.getmodebase(decoded.mode) == "L"
    mode = ("L" if is_grey else "RGB") + "A" * decoded.has_transparency_data
    bands = np.atleast_3d(np.asarray(decoded if decoded.mode == mode else decoded.convert(mode))).transpose(2, 0, 1)
    return Raster(bands[:-1], bands[-1]) if mode.endswith("A") else Raster(bands)


def pixels_of(decoded: Decoded, span: Span, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 of `shape`, which is [C, H, W]."""
    if isinstance(decoded, Image.Image) and span == BYTES:
        return fitted(decoded, shape)
    values, alpha, from_file, white_is_zero, orientation = as_raster(decoded)
    # Pillow, and most viewers, keep the high byte of a 16-bit colour file. Rounding would differ from them by 1.
    high_bytes = from_file and span == WORDS and values.dtype.kind == "u" and values.itemsize == 2
    high_bytes &= len(values) > 1 or alpha is not None
    pixels = (values >> 8).astype(np.uint8) if high_bytes else as_bytes(values, span)
    if white_is_zero:
        pixels = 255 - pixels
    if pixels.shape == shape and alpha is None and orientation == 1:
        return pixels
    if alpha is not None:
        image = from_pixels(np.concatenate([pixels, _opacity(alpha)[None]]))
    else:
        image = from_pixels(pixels, has_alpha=False) if from_file else from_array(pixels, shape[0])
    return fitted(upright(image, orientation), shape)


def _opacity(alpha: np.ndarray) -> np.ndarray:
    if alpha.dtype.kind == "u":
        return (alpha >> 8 * (alpha.itemsize - 1)).astype(np.uint8)
    return as_bytes(alpha, (0, 1) if alpha.max() <= 1 else BYTES)
