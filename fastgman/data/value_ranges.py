"""What an array of images means: its layout and its range of values."""

import numpy as np

from ..errors import DataError

CHANNELS = (1, 3, 4)
_OVERSHOOT = 1e-3  # of a float range: arithmetic leaves values such as 1.0000001 or -1e-9, which do not change it


def channels_first(array: np.ndarray) -> np.ndarray:
    """A view [n, C, H, W]."""
    shape = array.shape
    if array.ndim not in (3, 4):
        hint = "; are these labels?" if array.ndim == 1 else "; reshape flat images first" * (array.ndim == 2)
        raise DataError(f"images must be [n, H, W], [n, C, H, W] or [n, H, W, C], not of shape {shape}{hint}")
    if array.size == 0:
        raise DataError(f"there are no images: the shape is {shape}")
    if array.ndim == 3:
        if min(shape[1:]) <= max(CHANNELS):
            raise DataError(f"shape {shape} looks like one image, not [n, H, W]; add an axis in front")
        if shape[0] == shape[1] <= shape[2] // 2:
            raise DataError(f"shape {shape} could be [H, W, n] or [n, H, W]; give it as [n, 1, H, W]")
        return array[:, None]
    first, last = shape[1] in CHANNELS, shape[3] in CHANNELS
    if first == last:
        why = "either end could be the channels" if first else "neither axis 1 nor axis 3 has 1, 3 or 4 channels"
        raise DataError(f"the layout of shape {shape} is not clear: {why}")
    return array if first else array.transpose(0, 3, 1, 2)


def value_range(array: np.ndarray) -> tuple[float, float]:
    """The values that mean black and white."""
    if array.dtype.kind not in "buif":
        raise DataError(f"pixels must be numbers, not {array.dtype}")
    least, most = float(array.min()), float(array.max())
    if not np.isfinite([least, most]).all():
        first = next(index for index, image in enumerate(array) if not np.isfinite(image).all())
        raise DataError(f"image {first} holds NaN or infinity")
    if array.dtype.kind in "ui":
        if (array.dtype.kind, array.itemsize) == ("u", 2) and most >= 2**15:  # with less, it may have 10, 12 or 14 bits
            return 0, 2**16 - 1
        if least < 0 or most > 255:
            raise DataError(f"integer pixels must lie in [0, 255], and these span [{least:g}, {most:g}]")
        if most == 1:
            raise DataError("the integer pixels are all 0 or 1, which is black; multiply by 255 if 1 means white")
        return 0, 255
    for black, white in ((0, 1), (-1, 1), (0, 255)):
        if least >= black - _OVERSHOOT and most <= white + _OVERSHOOT:
            if white == 255 and most < 2:
                break  # far likelier an overshoot of [0, 1] than images this dark
            return black, white
    raise DataError(f"float pixels must fill [-1, 1], [0, 1] or [0, 255], and these span [{least:g}, {most:g}]")


def as_bytes(array: np.ndarray, black: float, white: float) -> np.ndarray:
    """uint8, rounded to nearest."""
    if array.dtype.kind in "ui" and (black, white) == (0, 255) and array.min() >= 0 and array.max() <= 255:
        return np.ascontiguousarray(array, np.uint8)
    scaled = (np.array(array, np.float32, order="C") - black) * np.float32(255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)
