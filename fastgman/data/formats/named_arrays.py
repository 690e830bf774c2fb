"""Finding the images and their labels among named arrays: in an .npz, in HDF5, or in a folder of .npy files."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError
from ..array_layout import CHANNELS
from ..contents import Contents, RawLabels, Stream, no_images
from ..folder_labels import labels_of_folders
from ..messages import listed
from ..splits import is_held_out, training_split

_IMAGE_NAMES = ("images", "x_train", "train_images")
_LABEL_NAMES = ("labels", "label", "y_train", "train_labels", "y", "targets")
_CLASS_NAMES = ("classes", "class_names", "label_names", "list_classes")
_IMAGE_WORD = re.compile(r"(?<![a-z])(images?|imgs?|data|x)(?![a-z])")
_LEAST_SIDE = 8


class Stored(NamedTuple):
    """An array that has not been read."""

    shape: tuple[int, ...]
    read: Callable[[], Any]


def contents_of_arrays(arrays: dict[str, Stored], read_each: Callable[[list[str]], Iterator[np.ndarray]]) -> Contents:
    """Of a file with one array of images, or else with one for each image, which `read_each` gives in one opening."""
    candidates = [key for key in arrays if image_count(arrays[key].shape) and not is_label_name(key)]
    # A lone array may have any shape, as the samples of a user's own networks do.
    keys = list(arrays) if len(arrays) == 1 else named_as_images(arrays) or candidates
    if not keys:
        shapes = listed([f"{key} {array.shape}" for key, array in arrays.items()])
        return no_images(f"none of its arrays is [n, H, W], [n, C, H, W] or [n, H, W, C]: {shapes}")
    if all(is_one_image(arrays[key].shape) for key in keys):
        items = Stream(lambda: zip(keys, read_each(keys), strict=True))
        return Contents(lambda: items, lambda: labels_of_folders(keys), len(keys))
    if len(keys := training_split(keys)) > 1:
        raise DataError(f"which of its arrays ({listed(keys)}) holds the images is not clear; name it 'images'")
    return contents_of_stack(arrays, keys[0])


def contents_of_stack(arrays: dict[str, Stored], key: str) -> Contents:
    """The array of that name, with the labels that stand beside it."""
    group, base = posixpath.split(key.lower())
    by_name = {name.lower(): array for name, array in arrays.items()}

    def beside(names: Iterable[str]) -> Stored | None:
        return next((by_name[path] for name in names if (path := posixpath.join(group, name)) in by_name), None)

    def labels() -> RawLabels | None:
        # x_test goes with y_test, and never with y_train.
        paired = [_IMAGE_WORD.sub(word, base) for word in ("labels", "label", "y")] if _IMAGE_WORD.search(base) else []
        usual = [name for name in _LABEL_NAMES if not (is_held_out(base) and "train" in name)]
        if (values := beside(paired + usual)) is None:
            return None
        if values.shape[:1] != arrays[key].shape[:1]:
            raise DataError(f"there are {arrays[key].shape[0]:,} images and {prod(values.shape[:1]):,} labels")
        names = beside(_CLASS_NAMES)
        return RawLabels(values.read(), None if names is None else np.ravel(names.read()).tolist())

    return Contents(arrays[key].read, labels, image_count(arrays[key].shape))


def named_as_images(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if posixpath.basename(key).lower() in _IMAGE_NAMES]


def is_label_name(key: str) -> bool:
    return posixpath.basename(key).lower() in _LABEL_NAMES


def is_one_image(shape: tuple[int, ...]) -> bool:
    """Whether the shape is [H, W, C] or [C, H, W]."""
    return len(shape) == 3 and min(shape) in CHANNELS and sorted(shape)[1] >= _LEAST_SIDE and shape[1] != min(shape)


def image_count(shape: tuple[int, ...]) -> int:
    """How many images an array of three or more axes would be, and 0 for any other."""
    return 0 if len(shape) < 3 else 1 if is_one_image(shape) else shape[0]
