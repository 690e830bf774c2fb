"""Which axis of an array is which."""

import numpy as np

from ..errors import DataError

CHANNELS = (1, 3, 4)
_MOST_BANDS = 15  # of a multispectral image; no run has a side this short


def channels_first(array: np.ndarray) -> np.ndarray:
    """A view [n, C, H, W] of [n, H, W], [n, C, H, W] or [n, H, W, C]."""
    shape = array.shape
    if array.ndim not in (3, 4):
        hint = {1: "; are these labels?", 2: "; reshape flat images first"}.get(array.ndim, "")
        raise DataError(f"images must be [n, H, W], [n, C, H, W] or [n, H, W, C], not of shape {shape}{hint}")
    if array.size == 0:
        raise DataError(f"there are no images: the shape is {shape}")
    if array.ndim == 3:
        _check_grey(shape)
        return array[:, None]
    first, last = shape[1] in CHANNELS, shape[3] in CHANNELS
    if first == last:
        why = "either end could be the channels" if first else "neither axis 1 nor axis 3 has 1, 3 or 4 channels"
        raise DataError(f"the layout of shape {shape} is not clear: {why}")
    return array if first else array.transpose(0, 3, 1, 2)


def _check_grey(shape: tuple[int, ...]) -> None:
    """Refuse three axes that may mean something other than [n, H, W]."""
    count, height, width = shape
    if min(height, width) <= max(CHANNELS):
        raise DataError(f"shape {shape} looks like one image, not [n, H, W]; add an axis in front")
    if count in (3, 4):
        raise DataError(
            f"shape {shape} could be one colour image or {count} grey ones; give it as [1, C, H, W] or [n, 1, H, W]"
        )
    has_bands_last = 2 * width < height and (count == height or width <= _MOST_BANDS)
    if has_bands_last or (count == height and width >= 2 * height):
        raise DataError(f"shape {shape} could be [H, W, n] or [n, H, W]; give it as [n, 1, H, W]")
