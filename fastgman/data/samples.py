"""Training data for users' own networks, which decide its shape."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..config.sizes import SIDES, is_built_in_size
from ..errors import DataError
from ..utils.devices import CPU
from ..utils.digests import digest_of
from .array_layout import CHANNELS, channels_first
from .contents import Items
from .images import Reading
from .labels import Labels
from .sources import contents_of
from .value_ranges import Span, as_bytes, range_of_array

BUILT_IN_SHAPES = (
    f"[C, H, W] with C in {CHANNELS}, and H and W multiples of {SIDES.step} from {SIDES[0]} to {SIDES[-1]}"
)


class Samples:
    """Training data [n, ...], ready to use. Trainers that share them share one digest and one copy on a device."""

    def __init__(self, host: Tensor, labels: Labels | None = None) -> None:
        if labels is not None and len(labels.indices) != len(host):
            raise DataError(f"there are {len(host):,} images and {len(labels.indices):,} labels")
        self.host, self.labels = host, labels
        self.resident: dict[torch.device, Tensor] = {}

    @cached_property
    def digest(self) -> str:
        """It covers the labels, if there are any, but not the names of their classes."""
        return digest_of(self.host) if self.labels is None else digest_of(self.host, self.labels.indices)


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in CHANNELS


def is_built_in_shape(shape: tuple[int, ...]) -> bool:
    return is_image_shape(shape) and is_built_in_size(*shape[1:])


def load_samples(reading: Reading, shape: tuple[int, ...], any_numbers: bool, converts: bool = False) -> Tensor:
    """[n, *shape] as uint8 pixels, whose channels must fit unless it `converts` them.

    With `any_numbers`, arrays that are not pixels stay as they are, in float32. A value range makes any array pixels.
    """
    if any_numbers:
        with contents_of(reading.source) as contents:
            array = _stacked(contents.images())
            if array is not None and (samples := _as_given(array, shape, reading.value_range)) is not None:
                reading.skipped = set()
                return samples
    if not is_image_shape(shape):
        raise DataError(f"images can be fitted only to [C, H, W] with C in {CHANNELS}, and the generator makes {shape}")
    images = reading.images((shape[1], shape[2]), shape[0] if converts else None)
    if images.shape[1] != shape[0]:
        mend = f"convert them with load_images(..., channels={shape[0]})"
        raise DataError(f"the images have {images.shape[1]} channels, and the generator's {shape[0]}; {mend}")
    return images


def _as_given(array: np.ndarray, shape: tuple[int, ...], value_range: Span | None) -> Tensor | None:
    """None for pixels that are to be fitted as images."""
    if array.dtype.kind not in "buif" or array.ndim == 0 or array.size == 0:
        raise DataError(f"samples must be numbers, and at least one, not {array.dtype} {array.shape}")
    pixels = value_range is not None or array.dtype == np.uint8 or (array.dtype.kind != "f" and array.ndim > 2)
    arranged = _arranged(array, shape)
    if pixels and (arranged is None or is_built_in_shape(shape)):
        return None
    if arranged is None:
        raise DataError(f"its samples have shape {array.shape[1:]}, and the generator's {shape}")
    if not pixels:
        return _floats(arranged)
    return torch.tensor(as_bytes(arranged, range_of_array(arranged, value_range)), device=CPU)


def _stacked(found: np.ndarray | Items) -> np.ndarray | None:
    """As one array, if the items are arrays of one shape."""
    if isinstance(found, np.ndarray):
        return found
    arrays: list[np.ndarray] = []
    for name, item in found:
        if isinstance(item, Exception):
            raise DataError(f"{name}: {item}") from item
        if not isinstance(item, np.ndarray) or (arrays and item.shape != arrays[0].shape):
            return None
        arrays.append(item)
    return np.array(arrays)


def _floats(array: np.ndarray) -> Tensor:
    samples = torch.from_numpy(np.array(array, np.float32, order="C"))
    if not (finite := samples.isfinite().reshape(len(samples), -1).all(1)).all():
        raise DataError(f"sample {int(finite.byte().argmin())} holds NaN or infinity")
    return samples


def _arranged(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    if array.shape[1:] == shape:
        return array
    if shape == (array[0].size,):  # flat samples, as a multilayer perceptron makes them
        return array.reshape(len(array), -1)
    with suppress(DataError):
        if (images := channels_first(array)).shape[1:] == shape:
            return images
    return None
