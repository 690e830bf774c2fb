"""Training data for users' own networks, which decide its shape."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ..config import IMAGE_SIZES
from ..errors import DataError
from .arrays import CHANNELS, channels_first, value_range
from .images import Source, as_array, load_images, named

BUILT_IN_SHAPES = f"[C, S, S] with C in {CHANNELS} and S in {IMAGE_SIZES}"


def is_built_in_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in CHANNELS and shape[1] == shape[2] and shape[1] in IMAGE_SIZES


def load_samples(source: Source, shape: tuple[int, ...]) -> Tensor:
    """[n, *shape]: pixels as uint8, and any other numbers as float32, unchanged."""
    with named(source):
        array = as_array(source)
        if array.dtype.kind not in "buif" or array.ndim == 0 or array.size == 0:
            raise DataError(f"samples must be a non-empty array of numbers, not {array.dtype} of shape {array.shape}")
        pixels = array.dtype == np.uint8 or (array.dtype.kind != "f" and array.ndim > 2)
        arranged = _arranged(array, shape)
        if arranged is None and not (pixels and is_built_in_shape(shape)):
            raise DataError(f"its samples have shape {array.shape[1:]}, and the generator's {shape}")
        if arranged is not None and pixels:
            return torch.from_numpy(arranged.astype(np.uint8, order="C")) * int(255 // value_range(array)[1])
        if arranged is not None:
            samples = torch.from_numpy(arranged.astype(np.float32, order="C"))
            if not (finite := samples.isfinite().reshape(len(samples), -1).all(1)).all():
                raise DataError(f"sample {int(finite.byte().argmin())} holds NaN or infinity")
            return samples
    return load_images_like(source, shape)


def load_images_like(source: Source, shape: tuple[int, ...]) -> Tensor:
    """uint8 [n, *shape] for a shape that the built-in networks take."""
    images = load_images(source, shape[1])
    if images.shape[1] != shape[0]:
        raise DataError(f"the images have {images.shape[1]} channels, and the generator's {shape[0]}")
    return images


def _arranged(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    if array.shape[1:] == shape:
        return array
    if shape == (array[0].size,):  # flat samples, as a multilayer perceptron makes them
        return array.reshape(len(array), -1)
    with suppress(DataError):
        if (images := channels_first(array)).shape[1:] == shape:
            return images
    return None
