"""TIFFs, through tifffile: any number type, and bands that are not colours."""

from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ..errors import DataError
from .array_layout import CHANNELS
from .limits import check_pixels
from .rasters import Header, Raster

if TYPE_CHECKING:
    from tifffile import TiffPage

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# The values of the tags PhotometricInterpretation and ExtraSamples.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2
_OLD_JPEG = 6


def only_page(file: BinaryIO) -> "TiffPage":
    """The picture in the file, without its thumbnails and masks."""
    from tifffile import TiffFile

    tiff = TiffFile(file)
    pages = [page.aspage() for page in tiff.pages]
    if not pages:
        raise DataError("it is damaged: no page can be found")
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    # ImageJ lists only the first page of a large stack, and so may tifffile.
    is_truncated = (tiff.is_imagej or tiff.is_shaped) and tiff.series[0].size > pages[0].size
    if len(pages) > 1 or pages[0].imagedepth > 1 or is_truncated:
        raise DataError("it is a stack of pages, of which all but one would be lost; save them as files or an array")
    check_pixels(pages[0].imagelength, pages[0].imagewidth)
    return pages[0]


def is_raster(page: "TiffPage") -> bool:
    """Whether its numbers are plain grey or RGB values. tifffile converts no others, such as a palette or CMYK."""
    is_plain = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and page.compression != _OLD_JPEG
    has_whole_bytes = isinstance(page.bitspersample, int) and page.bitspersample >= 8
    return is_plain and has_whole_bytes and _PREMULTIPLIED not in page.extrasamples


def header_of(page: "TiffPage") -> Header:
    count = page.samplesperpixel
    # Without the tag, the fourth band of RGB is by custom alpha.
    has_alpha = page.extrasamples[-1] == _ALPHA if page.extrasamples else (page.photometric, count) == (_RGB, 4)
    if page.dtype is None or count not in ((2, 4) if has_alpha else CHANNELS):
        raise DataError(f"it has {count} bands of {page.dtype}; save 1, 3 or 4 of them, as files or an array")

    def decode() -> Raster:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [bands stored apart, H, W, bands stored together]
        bands = planes.transpose(0, 3, 1, 2).reshape(count, *planes.shape[1:3])
        return Raster(
            bands[:-1] if has_alpha else bands,
            bands[-1] if has_alpha else None,
            white_is_zero=page.photometric == _WHITE_IS_ZERO,
            orientation=int(page.tags.valueof("Orientation", 1)),
        )

    return Header((1 if count < 3 else 3, page.imagelength, page.imagewidth), np.dtype(page.dtype), decode)
