"""Opening one image: a file of any format, a PIL image or an array."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile

from . import png, tiff
from .array_layout import channels_first
from .contents import Item
from .conversions import upright
from .limits import check_pixels
from .rasters import Decoded, Header, Raster

_UINT8, _UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)


@contextmanager
def opened(item: Item) -> Iterator[Header]:
    """The image can be decoded only inside the block."""
    if isinstance(item, np.ndarray):
        values = channels_first(item[None])[0]
        yield Header(values.shape, values.dtype, lambda: Raster(values, from_file=False))
    elif isinstance(item, Image.Image):
        yield _header_of_image(item)
    else:
        with item() as file:
            yield _header_of_file(file)


def _header_of_file(file: BinaryIO) -> Header:
    start = file.read(len(png.SIGNATURE))
    file.seek(0)
    if start == png.SIGNATURE:
        return _header_of_png(png.checked(file.read()))
    if start.startswith(tiff.SIGNATURES):
        page = tiff.only_page(file)
        if tiff.is_raster(page):
            return tiff.header_of(page)
    Image.init()
    formats = ["JPEG", *(name for name in Image.ID if name != "EPS")]  # EPS would run Ghostscript
    image = Image.open(file, formats=formats)
    if start.startswith(tiff.SIGNATURES):
        image.seek(page.index)
    return _header_of_image(image)


def _header_of_png(data: bytes) -> Header:
    image = PngImageFile(BytesIO(data))
    header = _header_of_image(image)
    if png.is_deep_colour(data):  # Pillow would drop the low bytes
        return Header(header.shape, _UINT16, lambda: png.deep_colour(data, _orientation(image)))
    return header


def _header_of_image(image: Image.Image) -> Header:
    check_pixels(image.height, image.width)
    if image.mode == "F" or image.mode.startswith("I"):
        raster = _deep_grey(image)
        return Header(raster.values.shape, raster.values.dtype, lambda: raster)
    return Header((_channels(image), image.height, image.width), _UINT8, partial(_eight_bit, image))


def _channels(image: Image.Image) -> int:
    """1 for a grey mode or a palette image that shows only greys, and 3 for any other."""
    if image.mode in ("P", "PA"):
        return 1 if np.ptp(np.asarray(image.convert("RGBA"))[..., :3], axis=2).max() == 0 else 3
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def _eight_bit(image: Image.Image) -> Decoded:
    image.load()
    return upright(image, _orientation(image))


def _deep_grey(image: Image.Image) -> Raster:
    values = np.asarray(image)
    if image.mode == "I" and 0 <= values.min() <= values.max() < 2**16:  # as Pillow opens a 16-bit PGM
        values = values.astype(np.uint16)
    clear = image.info.get("transparency")
    alpha = None if clear is None else np.where(values == clear, 0, 255).astype(np.uint8)
    return Raster(values[None], alpha, orientation=_orientation(image))


def _orientation(image: Image.Image) -> int:
    """Of a loaded image. Pillow turns a TIFF itself as it loads it."""
    with suppress(Exception):  # viewers show a picture with damaged EXIF data as it is stored
        if image.info:
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1
