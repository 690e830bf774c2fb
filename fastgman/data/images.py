"""Loading images, at a size that the networks take."""

import sys
import warnings
from math import prod
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from ..config.rules import OFF, one_of
from ..config.sizes import IMAGE_SIZE, Size, height_and_width, is_built_in_size
from .array_layout import CHANNELS, channels_first
from .contents import Contents
from .conversions import fitted, from_array
from .item_reader import ItemReader
from .limits import LARGE_ARRAY, check_fits_memory
from .sources import Source, contents_of, name_of
from .value_ranges import BYTES, VALUE_RANGE, Span, as_bytes, number_type, range_of_array

Shape = tuple[int, ...]  # [C, H, W]

_USUAL_SIDES = (16, 32, 64, 128, 256)
_LARGEST_DEFAULT_SIDE = 64
_MNIST_SIZE, _PADDED_SIZE, _MARGIN = (28, 28), (32, 32), 2
# A set's border is black if this share of it is no brighter than this. Clothes touch it, and JPEG speckles it.
_BLACK_SHARE, _NEARLY_BLACK = 2 / 3, 8
_CHUNK_VALUES = 2**22  # converted at a time, so that no float copy of the whole set exists


def load_images(
    path: Source,
    size: Size | None = None,
    channels: int | None = None,
    *,
    value_range: tuple[float, float] | None = None,
    skip_bad: bool = False,
    progress: bool = True,
) -> Tensor:
    """uint8 [n, C, H, W]. A memory map of 1 GiB or more that needs no conversion stays on the disk, read-only.

    Args:
        path: a folder, zip or tar of images; a .npy, .npz, HDF5, parquet, IDX or pixel CSV file, or a folder of them;
            a CIFAR folder; an array, a tensor or a Dataset; "mnist", "fashion-mnist", "cifar10" or "celeba"; or None
            for the demo digits.
        size: a side, or (height, width), in multiples of 8 from 16 to 512. Images are centre-cropped and resized: by
            default to the largest of 16, 32 and 64 that they fill. 28×28 on a black border is padded to 32×32.
        channels: 1, 3 or 4. By default an array keeps its own, and image files get 1 if all are grey and else 3.
        value_range: the values that mean black and white, such as (0, 4095). Values beyond them are clipped. By default
            it follows from the type and the extremes of the whole set, and a set whose range is unclear is refused.
        skip_bad: leave out images that cannot be read, with a warning, instead of stopping.
        progress: show a progress bar, and one line on what was found and done.
    """
    size = (IMAGE_SIZE | OFF).check("size", size)
    return Reading(path, channels, skip_bad, progress, value_range).images(size)


class Reading:
    """A source with the options for reading it. It reads each size once, for all who share it."""

    def __init__(
        self,
        source: Source,
        channels: int | None = None,
        skip_bad: bool = False,
        progress: bool = False,
        value_range: Span | None = None,
    ) -> None:
        self.source, self.skip_bad, self._progress = source, skip_bad, progress
        self.channels: int | None = (one_of(*CHANNELS) | OFF).check("channels", channels)
        given = value_range.tolist() if isinstance(value_range, np.ndarray) else value_range  # as np.percentile gives
        self.value_range: Span | None = (VALUE_RANGE | OFF).check("value_range", given)
        self.skipped: set[int] | None = None  # the places of the bad images, once the source has been read
        self._loaded: dict[tuple[Shape | None, int | None, bool], Tensor] = {}

    @classmethod
    def of(cls, source: "Source | Reading", progress: bool = False) -> "Reading":
        return source if isinstance(source, Reading) else cls(source, progress=progress)

    def images(self, size: Size | None, channels: int | None = None, own_size: bool = False) -> Tensor:
        """uint8 [n, C, H, W].

        With `own_size` and no `size`, images that share one built-in size keep it, and others get up to 256 pixels.
        """
        sides, channels = height_and_width(size) if size else None, channels or self.channels
        own_size = own_size and size is None
        if (sides, channels, own_size) not in self._loaded:
            with contents_of(self.source) as contents:
                images = self._read(contents, sides, channels, own_size)
            self._loaded[sides, channels, own_size] = images
            for each in (channels, images.shape[1]):
                self._loaded.setdefault((tuple(images.shape[2:]), each, False), images)
        return self._loaded[sides, channels, own_size]

    def _read(self, contents: Contents, size: Shape | None, channels: int | None, own_size: bool) -> Tensor:
        found = contents.images()
        if self.skip_bad and isinstance(found, np.ndarray) and found.dtype.kind == "f":  # an image may hold NaN
            found = [(f"image {index}", image) for index, image in enumerate(channels_first(found))]
        if isinstance(found, np.ndarray):
            array, self.skipped = channels_first(found), set()
            span = range_of_array(array, self.value_range)
            shapes, ranges = [array.shape[1:]], {number_type(array.dtype): span}
        else:
            reader = ItemReader(found, contents.count, self.value_range, self.skip_bad, self._progress)
            shapes, ranges, self.skipped = reader.shapes, reader.ranges, set(reader.bad)
        size = size or _default_size(shapes, own_size)
        channels = channels or max(shape[0] for shape in shapes)

        # Whether 28×28 is padded depends on its pixels, so it is first read as it is.
        may_pad = all(shape[1:] == _MNIST_SIZE for shape in shapes) and size[0] == size[1] and size[0] in _USUAL_SIDES
        first_shape = (channels, *(_MNIST_SIZE if may_pad else size))
        if isinstance(found, np.ndarray):
            images = _converted(array, span, first_shape)
        else:
            images = _allocated(len(shapes), first_shape)
            reader.read_into(images)
        pads = may_pad and _has_black_border(images)
        if pads:
            images = np.pad(images, [(0, 0), (0, 0), (_MARGIN, _MARGIN), (_MARGIN, _MARGIN)])
        if images.shape[2:] != size:
            images = _converted(images, BYTES, (channels, *size))

        if self._progress:
            print(f"{name_of(self.source)}: {_summary(images, shapes, ranges, pads)}", file=sys.stderr)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # a memory map
            return torch.from_numpy(images)


def as_rgb(images: Tensor) -> Tensor:
    """uint8 [n, C, H, W] on the CPU -> [n, 3, H, W], on white where it is transparent."""
    if images.shape[1] == 4:
        return torch.from_numpy(_converted(images.numpy(), BYTES, (3, *images.shape[2:])))
    return images.expand(-1, 3, -1, -1)


def _default_size(shapes: list[Shape], own_size: bool) -> Shape:
    sizes = {shape[1:] for shape in shapes}
    if sizes == {_MNIST_SIZE}:
        return _PADDED_SIZE
    if own_size and len(sizes) == 1 and is_built_in_size(*shapes[0][1:]):
        return shapes[0][1:]
    filled = median_low(min(shape[1:]) for shape in shapes)
    largest = filled if own_size else min(filled, _LARGEST_DEFAULT_SIDE)
    return height_and_width(max((side for side in _USUAL_SIDES if side <= largest), default=_USUAL_SIDES[0]))


def _has_black_border(images: np.ndarray) -> bool:
    """With four channels the border must be transparent, as the padding would be."""
    border = np.concatenate([images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1]], axis=2)
    return bool((border.max(axis=1) <= _NEARLY_BLACK).mean() >= _BLACK_SHARE)


def _allocated(count: int, shape: Shape) -> np.ndarray:
    check_fits_memory(
        count * prod(shape),
        f"{count:,} images of {_written(shape)}",
        "lower the size, or save them as a uint8 .npy file of that shape, which is mapped",
    )
    return np.zeros((count, *shape), np.uint8)


def _converted(array: np.ndarray, span: Span, shape: Shape) -> np.ndarray:
    """[n, C, H, W] -> uint8 [n, *shape]."""
    mapped = isinstance(array, np.memmap) and array.nbytes >= LARGE_ARRAY and min(array.strides) >= 0
    if mapped and array.dtype == np.uint8 and span == BYTES and array.shape[1:] == shape:
        return array
    images = _allocated(len(array), shape)
    at_once = max(1, _CHUNK_VALUES // prod(array.shape[1:]))
    for start in range(0, len(array), at_once):
        pixels = as_bytes(array[start : start + at_once], span)
        if array.shape == images.shape:
            images[start : start + at_once] = pixels
        else:
            for index, image in enumerate(pixels, start):
                images[index] = fitted(from_array(image, shape[0]), shape)
    return images


def _summary(images: np.ndarray, shapes: list[Shape], ranges: dict[str, Span], pads: bool) -> str:
    """What was found, and what was done to it."""
    target = images.shape[1:]
    found = _written(shapes[0]) if len(set(shapes)) == 1 else "several shapes"
    spans = [
        f"[{black:g}, {white:g}]" + (f" ({family})" if len(ranges) > 1 else "")
        for family, (black, white) in sorted(ranges.items())
    ]
    if all(shape[1:] == target[1:] for shape in shapes):
        verb = "converted"
    elif pads:
        verb = "padded" if target[1:] == _PADDED_SIZE else "padded and resized"
    else:
        verb = "cropped and resized"
    done = "" if set(shapes) == {target} else f", {verb} to {_written(target)}"
    return f"{len(images):,} images of {found} in {' and '.join(spans)}{done}"


def _written(shape: Shape) -> str:
    return "×".join(map(str, shape))
