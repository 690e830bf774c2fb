"""The one rule for which pixel values mean black and white."""

import warnings
from math import isfinite

import numpy as np

from ..config.rules import Rule, pair
from ..errors import DataError

Span = tuple[float, float]  # (black, white) of a range, or (least, most) of some values

BYTES: Span = (0, 255)
WORDS: Span = (0, 65535)
DIM = 1 / 8  # a set that stays below this share of white is nearly black

_FINITE = Rule("finite", lambda value: type(value) in (int, float) and isfinite(value))
VALUE_RANGE = Rule(
    "two different finite numbers, the values that mean black and white",
    lambda value: pair(_FINITE).accepts(value) and value[0] != value[1],
)

_OVERSHOOT = 0.02  # of a float range: resizing and rounding leave values just outside it
_ROUNDING = 1e-3


def number_type(dtype: np.dtype) -> str:
    """The family of a dtype. Pixels of one family share one range."""
    if dtype.kind not in "buif":
        raise DataError(f"pixels must be numbers, not {dtype}")
    if dtype.kind == "u" and dtype.itemsize <= 2:
        return "uint8" if dtype.itemsize == 1 else "uint16"
    return {"b": "bool", "f": "float"}.get(dtype.kind, "integer")


def extremes_of(values: np.ndarray, clips: bool) -> Span | None:
    """The least and the greatest value, or None if one is NaN, or infinite where no given range `clips` it."""
    least, most = float(values.min()), float(values.max())
    return (least, most) if (isfinite(least) and isfinite(most)) or (clips and least <= most) else None


def range_of_array(array: np.ndarray, given: Span | None) -> Span:
    """The range of a whole set [n, ...]."""
    family = number_type(array.dtype)
    extremes = extremes_of(array, given is not None)
    if extremes is None:
        first = next(index for index, image in enumerate(array) if extremes_of(image, given is not None) is None)
        raise DataError(f"image {first} holds NaN or infinity")
    return ranges_of({family: extremes}, given)[family]


def ranges_of(extremes: dict[str, Span], given: Span | None) -> dict[str, Span]:
    """The range of each number type in a set, from the extremes of all its images of that type."""
    if given is not None:
        # Beside deeper images, 8-bit ones are not what the user is describing.
        return {family: BYTES if family == "uint8" and len(extremes) > 1 else given for family in extremes}
    ranges = {family: _usual_range(family, *span) for family, span in extremes.items()}
    for family, (black, white) in ranges.items():
        least, most = extremes[family]
        if black < most < black + DIM * (white - black):
            warnings.warn(
                f"the {family} pixels span only [{least:g}, {most:g}], which is nearly black in [{black}, {white}]; "
                "if another value means white, give value_range (--value-range)",
                stacklevel=2,
            )
    return ranges


def _usual_range(family: str, least: float, most: float) -> Span:
    if family == "bool":
        return 0, 1
    if family == "float":
        from_zero, up_to_one = least >= -max(_ROUNDING, _OVERSHOOT * most), most <= 1 + _OVERSHOOT
        if from_zero and up_to_one:
            return 0, 1
        if from_zero and 255 * DIM <= most <= 255 * (1 + _OVERSHOOT):
            return BYTES
        if up_to_one and -1 - _OVERSHOOT <= least <= -most / 2:  # less far below zero, it may be an overshoot
            return -1, 1
        why = "they fill none of [-1, 1], [0, 1] and [0, 255]"
    elif least >= 0 and most == 1:
        why = "they are all 0 or 1, as in a mask"
    elif least >= 0 and most <= 255:
        return BYTES
    elif family != "uint16":
        why = "they do not lie in [0, 255]"
    elif most >= 2**15:
        return WORDS
    else:
        why = "they may use 10, 12 or 14 of their 16 bits"
    raise DataError(
        f"the {family} pixels span [{least:g}, {most:g}], and their range is not clear: {why}. "
        "Say which values mean black and white with value_range (--value-range BLACK WHITE)"
    )


def as_bytes(values: np.ndarray, span: Span) -> np.ndarray:
    """uint8, rounded to nearest, and clipped to the range."""
    if values.dtype == np.uint8 and span == BYTES:
        return values
    black, white = span
    scaled = (np.array(values, np.float32, order="C") - black) * np.float32(255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)
