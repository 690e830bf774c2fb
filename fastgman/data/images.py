"""Loading images, at a size that the networks take."""

import sys
import warnings
from itertools import product
from math import isfinite
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from ..config.rules import OFF, Rule, one_of
from ..config.sizes import IMAGE_SIZE, Size, height_and_width
from .item_reader import ItemReader
from .limits import check_fits_memory
from .pictures import MNIST_SIDE, PADDED_SIDE, from_pixels, to_pixels
from .sources import Contents, Source, contents_of, name_of
from .value_ranges import CHANNELS, as_bytes, channels_first, value_range

VALUE_RANGE = Rule(
    "two different finite numbers, the values that mean black and white",
    lambda value: (
        isinstance(value, tuple)
        and len(value) == 2
        and all(type(end) in (int, float) and isfinite(end) for end in value)
        and value[0] != value[1]
    ),
)

_USUAL_SIDES = (16, 32, 64, 128, 256)
_LARGEST_DEFAULT_SIZE = 64
_CHUNK_VALUES = 2**22  # converted at a time, so that no float copy of the whole set exists
_LEAST_MAPPED_BYTES = 2**30  # a smaller memory map is simply read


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
        path: a folder or zip of images; an IDX file or its folder; a CIFAR-10 folder; a .npy or .npz file; an array, a
            tensor or a Dataset; "mnist", "fashion-mnist", "cifar10" or "celeba"; or None for the demo digits.
        size: 28×28 is padded to 32×32 with black. Other shapes are centre-cropped and resized: by default to the
            largest allowed side that they fill, and to 64 at most.
        channels: 1, 3 or 4. By default an array keeps its own, and image files get 1 if all are grey and else 3.
        skip_bad: leave out images that cannot be read, with a warning, instead of stopping.
        progress: show a progress bar, and one line on what was found and done.
    """
    size, channels = (
        (IMAGE_SIZE | OFF).check("size", size),
        (one_of(*CHANNELS) | OFF).check("channels", channels),
    )
    return Reading(path, channels, skip_bad, progress, value_range).images(size)


class Reading:
    """A source with the options for reading it. It reads each size once, for all who share it."""

    def __init__(
        self,
        source: Source,
        channels: int | None = None,
        skip_bad: bool = False,
        progress: bool = False,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        self.value_range = (VALUE_RANGE | OFF).check("value_range", value_range)
        self.source, self.skip_bad, self.channels, self._progress = source, skip_bad, channels, progress
        self.skipped: set[int] | None = None  # the places of the bad images, once the source has been read
        self._loaded: dict[tuple[tuple[int, int] | None, int | None], Tensor] = {}

    @classmethod
    def of(cls, source: "Source | Reading", progress: bool = False) -> "Reading":
        return source if isinstance(source, Reading) else cls(source, progress=progress)

    def images(
        self, size: Size | None, channels: int | None = None, largest_default: int = _LARGEST_DEFAULT_SIZE
    ) -> Tensor:
        size, channels = height_and_width(size) if size else None, channels or self.channels
        if (size, channels) not in self._loaded:
            with contents_of(self.source) as contents:
                images = self._read(contents, size, channels, largest_default)
            for key in product((size, (images.shape[2], images.shape[3])), (channels, images.shape[1])):
                self._loaded.setdefault(key, images)
        return self._loaded[size, channels]

    def _read(
        self, contents: Contents, size: tuple[int, int] | None, channels: int | None, largest_default: int
    ) -> Tensor:
        if isinstance(contents, np.ndarray):
            array, self.skipped = channels_first(contents), set()
            shapes, span = [array.shape[1:]], self.value_range or value_range(array)
        else:
            reader = ItemReader(contents, self.skip_bad, self._progress, self.value_range)
            shapes, span, self.skipped = [facts[:3] for facts in reader.facts], reader.value_range, set(reader.bad)
        is_mnist = all(shape[1:] == (MNIST_SIDE, MNIST_SIDE) for shape in shapes)
        side = min(median_low(min(shape[1:]) for shape in shapes), largest_default)
        size = size or height_and_width(
            PADDED_SIDE if is_mnist else max((each for each in _USUAL_SIDES if each <= side), default=_USUAL_SIDES[0])
        )
        pads, target = (
            is_mnist and size[0] == size[1] in _USUAL_SIDES,
            (channels or max(shape[0] for shape in shapes), *size),
        )

        if isinstance(contents, np.ndarray):
            images = _converted(array, span, target, pads)
        else:
            images = _allocated(len(shapes), target)
            reader.decode_into(images, pads)
        if self._progress:
            found = f"of {_written(shapes[0])}" if len(set(shapes)) == 1 else "of several shapes"
            verb = "padded" if pads and size[0] == PADDED_SIDE else "cropped and resized"
            verb = "converted" if all(shape[1:] == target[1:] for shape in shapes) else verb
            done = "" if set(shapes) == {target} else f", {verb} to {_written(target)}"
            print(
                f"{name_of(self.source)}: {len(images):,} images {found} in [{span[0]}, {span[1]}]{done}",
                file=sys.stderr,
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # a memory map
            return torch.from_numpy(images)


def as_rgb(images: Tensor) -> Tensor:
    """uint8 [n, C, H, W] on the CPU -> [n, 3, H, W], on white where it is transparent."""
    if images.shape[1] == 4:
        return torch.from_numpy(
            np.stack([to_pixels(from_pixels(each), 3, each.shape[1:], False) for each in images.numpy()])
        )
    return images.expand(-1, 3, -1, -1)


def _written(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _allocated(count: int, shape: tuple[int, int, int]) -> np.ndarray:
    check_fits_memory(
        count * shape[0] * shape[1] * shape[2],
        f"{count:,} images of {_written(shape)}",
        "lower the size, or save them as a uint8 .npy file of that shape, which is mapped",
    )
    return np.zeros((count, *shape), np.uint8)


def _converted(array: np.ndarray, span: tuple[float, float], shape: tuple[int, int, int], pads: bool) -> np.ndarray:
    mapped = isinstance(array, np.memmap) and array.nbytes >= _LEAST_MAPPED_BYTES and min(array.strides) >= 0
    if mapped and array.dtype == np.uint8 and array.shape[1:] == shape:
        return array
    images, margin = _allocated(len(array), shape), (PADDED_SIDE - MNIST_SIDE) // 2 * pads
    inner = images[:, :, margin : shape[1] - margin, margin : shape[2] - margin]
    at_once = max(1, _CHUNK_VALUES // array[0].size)
    for start in range(0, len(array), at_once):
        pixels = as_bytes(array[start : start + at_once], *span)
        if array.shape == inner.shape:
            inner[start : start + at_once] = pixels
        else:
            for index, image in enumerate(pixels, start):
                images[index] = to_pixels(from_pixels(image), shape[0], shape[1:], pads)
    return images
