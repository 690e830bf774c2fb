"""Loading images and bringing them to a size that the networks take."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from ..config import IMAGE_SIZES
from ..errors import DataError
from ..rules import OFF, one_of
from .arrays import channels_first, value_range
from .files import DIGITS, read_array

Source = str | PathLike[str] | np.ndarray | Tensor | None

_LARGEST_DEFAULT_SIZE = 64
_MNIST_SIDE, _PADDED_SIDE = 28, 32
_CHUNK_VALUES = 2**22  # converted at a time, so that no float copy of the whole set exists

log = logging.getLogger(__name__)


def load_images(path: Source, size: int | None = None) -> Tensor:
    """uint8 [n, C, size, size] from a file, a folder of IDX files, an array or a tensor. None gives the demo digits.

    28×28 is padded to 32×32 with black. Other shapes are centre-cropped and resized, by default to the largest
    allowed side that they fill, and to 64 at most.
    """
    size = (one_of(*IMAGE_SIZES) | OFF).check("size", size)
    with named(path) as name:
        array = channels_first(as_array(path))
        black, white = value_range(array)

    count, channels, height, width = array.shape
    size = size or _default_size(height, width)
    images = torch.empty(count, channels, size, size, dtype=torch.uint8, device="cpu")
    at_once = max(1, _CHUNK_VALUES // max(array[0].size, images[0].numel()))
    for start in range(0, count, at_once):
        chunk = torch.from_numpy(array[start : start + at_once].astype(np.float32))
        pixels = chunk.sub_(black).mul_(255 / (white - black)).round_().clamp_(0, 255)
        images[start : start + at_once] = _fitted(pixels, size)
    found = f"{name}: {count:,} images of {channels}×{height}×{width} in [{black}, {white}]"
    done = "padded" if (height, width, size) == (_MNIST_SIDE, _MNIST_SIDE, _PADDED_SIDE) else "fitted"
    log.info(found if height == width == size else f"{found}, {done} to {size}×{size}")
    return images


@contextmanager
def named(source: Source) -> Iterator[str]:
    """Put the source's name before any DataError."""
    name = "the demo digits" if source is None else str(source) if isinstance(source, str | PathLike) else "the data"
    try:
        yield name
    except DataError as error:
        raise DataError(f"{name}: {error}") from error.__cause__


def as_array(source: Any) -> np.ndarray:
    if source is None or isinstance(source, str | PathLike):
        return read_array(DIGITS if source is None else Path(source).expanduser())
    if isinstance(source, Tensor):
        return (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    if isinstance(source, np.ndarray):
        return source
    raise DataError(f"images come as a path, a NumPy array or a tensor, not as {type(source).__name__}")


def _default_size(height: int, width: int) -> int:
    if height == width == _MNIST_SIDE:
        return _PADDED_SIDE
    return max(
        (size for size in IMAGE_SIZES if size <= min(height, width, _LARGEST_DEFAULT_SIZE)), default=IMAGE_SIZES[0]
    )


def _fitted(pixels: Tensor, size: int) -> Tensor:
    if pixels.shape[2:] == (_MNIST_SIDE, _MNIST_SIDE):
        pixels = pad(pixels, [(_PADDED_SIDE - _MNIST_SIDE) // 2] * 4)
    height, width = pixels.shape[2:]
    side = min(height, width)
    pixels = pixels.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    if side == size:
        return pixels
    return interpolate(pixels, (size, size), mode="bicubic", antialias=True).round_().clamp_(0, 255)
