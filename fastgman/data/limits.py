"""Sizes past which data are refused before anything is unpacked."""

from ..errors import DataError
from ..utils.memory import host_bytes

MOST_PIXELS = 80_000_000  # in one image
LARGEST_PACKED_IMAGE = 2**29  # bytes of an image file in an archive, unpacked
LARGE_ARRAY = 2**30  # bytes from which an array on the disk is not read whole


def check_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise DataError(f"it has {width}×{height} pixels, and the limit is {MOST_PIXELS:,}")


def check_fits_memory(size: int, what: str, remedy: str = "save the images as an uncompressed .npy file") -> None:
    if size > (limit := host_bytes()):
        raise DataError(
            f"{what} would take {size / 2**30:,.1f} GiB, and this machine has {limit / 2**30:,.1f}; {remedy}"
        )
