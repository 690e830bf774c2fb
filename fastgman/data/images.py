"""Loading images, at a size that the networks take."""

import sys
import warnings
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from ..config import IMAGE_SIZES
from ..rules import OFF, one_of
from .arrays import CHANNELS, as_bytes, channels_first, value_range
from .items import ItemReader
from .limits import check_fits_memory
from .pictures import MNIST_SIDE, PADDED_SIDE, from_pixels, to_pixels
from .sources import Contents, Source, contents_of, name_of

_LARGEST_DEFAULT_SIZE = 64
_CHUNK_VALUES = 2**22  # converted at a time, so that no float copy of the whole set exists
_LEAST_MAPPED_BYTES = 2**30  # a smaller memory map is simply read


def load_images(
    path: Source, size: int | None = None, channels: int | None = None, *, skip_bad: bool = False, progress: bool = True
) -> Tensor:
    """uint8 [n, C, size, size]. A memory map of 1 GiB or more that needs no conversion stays on the disk, read-only.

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
        (one_of(*IMAGE_SIZES) | OFF).check("size", size),
        (one_of(*CHANNELS) | OFF).check("channels", channels),
    )
    with contents_of(path) as contents:
        return images_in(contents, name_of(path), size, channels, skip_bad, progress)


def images_in(
    contents: Contents, name: str, size: int | None, channels: int | None, skip_bad: bool, progress: bool
) -> Tensor:
    if isinstance(contents, np.ndarray):
        array = channels_first(contents)
        shapes, span = [array.shape[1:]], value_range(array)
    else:
        reader = ItemReader(contents, skip_bad, progress)
        shapes, span = [facts[:3] for facts in reader.facts], reader.value_range
    is_mnist = all(shape[1:] == (MNIST_SIDE, MNIST_SIDE) for shape in shapes)
    size = size or (PADDED_SIDE if is_mnist else _default_size(median_low(min(shape[1:]) for shape in shapes)))
    pads, target = is_mnist and size in IMAGE_SIZES, (channels or max(shape[0] for shape in shapes), size, size)

    if isinstance(contents, np.ndarray):
        images = _converted(array, span, target, pads)
    else:
        images = _allocated(len(shapes), target)
        reader.decode_into(images, pads)
    if progress:
        found = f"of {_written(shapes[0])}" if len(set(shapes)) == 1 else "of several shapes"
        done = "" if set(shapes) == {target} else f", {_verb(pads and size == PADDED_SIDE)} to {_written(target)}"
        print(f"{name}: {len(images):,} images {found} in [{span[0]}, {span[1]}]{done}", file=sys.stderr)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # a memory map
        return torch.from_numpy(images)


def as_rgb(images: Tensor) -> Tensor:
    """uint8 [n, C, H, W] on the CPU -> [n, 3, H, W], on white where it is transparent."""
    if images.shape[1] == 4:
        return torch.from_numpy(
            np.stack([to_pixels(from_pixels(each), 3, images.shape[2], False) for each in images.numpy()])
        )
    return images.expand(-1, 3, -1, -1)


def _written(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _verb(only_padded: bool) -> str:
    return "padded" if only_padded else "cropped and resized"


def _default_size(side: int) -> int:
    return max((size for size in IMAGE_SIZES if size <= min(side, _LARGEST_DEFAULT_SIZE)), default=IMAGE_SIZES[0])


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
                images[index] = to_pixels(from_pixels(image), shape[0], shape[1], pads)
    return images
