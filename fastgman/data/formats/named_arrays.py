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
from ..messages import listed, warn_passed_over
from ..splits import is_held_out, snake_case, training_split

_IMAGE_NAMES = ("images", "x_train", "train_images")
_SINGULAR_NAMES = ("image", "img")
_LABEL_NAMES = ("labels", "label", "y_train", "train_labels", "y", "target", "targets")
_CLASS_NAMES = ("classes", "class_names", "label_names", "list_classes")
_IMAGE_WORD = re.compile(r"(?<![a-z])(images?|imgs?|data|x)(?![a-z])")
_LEAST_SIDE, _MOST_ELONGATED = 8, 8
_FLAT_DIGIT = 28 * 28


class Stored(NamedTuple):
    """An array that has not been read."""

    shape: tuple[int, ...]
    read: Callable[[], Any]


def contents_of_arrays(arrays: dict[str, Stored], read_each: Callable[[list[str]], Iterator[np.ndarray]]) -> Contents:
    """Of a file with one array of images, or else with one for each image, which `read_each` gives in one opening."""
    candidates = [key for key in arrays if image_count(arrays[key].shape) and not is_label_name(key)]
    candidates = candidates or [key for key in _SINGULAR_NAMES if key in arrays and is_plane(arrays[key].shape)]
    # A lone array may have any shape, as the samples of a user's own networks do.
    keys = list(arrays) if len(arrays) == 1 else named_as_images(arrays) or candidates
    if not keys:
        shapes = listed([f"{key} {array.shape}" for key, array in arrays.items()])
        return no_images(f"none of its arrays is [n, H, W], [n, C, H, W] or [n, H, W, C]: {shapes}")
    if len(keys) > 1 and all(is_one_image(arrays[key].shape) for key in keys):
        warn_passed_over([key for key, array in arrays.items() if is_plane(array.shape) and not is_label_name(key)])
        items = Stream(lambda: zip(keys, read_each(keys), strict=True))
        return Contents(lambda: items, lambda: labels_of_folders(keys), len(keys))
    if len(keys := training_split(keys)) > 1:
        raise DataError(f"which of its arrays ({listed(keys)}) holds the images is not clear; call only that 'images'")
    key, (shape, read) = keys[0], arrays[keys[0]]
    # [3, H, W] could also be three grey images, unless its name says that it is one.
    is_single = is_one_image(shape) and (key in _SINGULAR_NAMES or shape[0] not in CHANNELS)
    if is_single or (key in _SINGULAR_NAMES and is_plane(shape) and not looks_like_table(shape)):
        arrays = arrays | {key: Stored((1, *shape), lambda: read()[None])}
    return contents_of_stack(arrays, key)


def contents_of_stack(arrays: dict[str, Stored], key: str) -> Contents:
    """The array of that name, with the labels that stand beside it."""
    group, base = posixpath.split(snake_case(key))
    by_name = {snake_case(name): array for name, array in arrays.items()}

    def beside(names: Iterable[str]) -> Stored | None:
        return next((by_name[path] for name in names if (path := posixpath.join(group, name)) in by_name), None)

    def labels() -> RawLabels | None:
        # x_test goes with y_test, and never with y_train.
        paired = [_IMAGE_WORD.sub(word, base) for word in ("labels", "label", "y")] if _IMAGE_WORD.search(base) else []
        usual = [name for name in _LABEL_NAMES if not (is_held_out(base) and "train" in name)]
        if (values := beside(paired + usual)) is None:
            return None
        if prod(values.shape[:1]) != arrays[key].shape[0]:
            raise DataError(f"there are {arrays[key].shape[0]:,} images and {prod(values.shape[:1]):,} labels")
        names = beside(_CLASS_NAMES)
        return RawLabels(np.atleast_1d(values.read()), None if names is None else np.ravel(names.read()).tolist())

    return Contents(arrays[key].read, labels, image_count(arrays[key].shape))


def named_as_images(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if posixpath.basename(key).lower() in _IMAGE_NAMES]


def is_label_name(key: str) -> bool:
    """With any shard's number after it."""
    return posixpath.basename(key).lower().rstrip("0123456789_-") in _LABEL_NAMES


def is_plane(shape: tuple[int, ...]) -> bool:
    """Whether the shape may be [H, W]."""
    return len(shape) == 2 and min(shape) >= _LEAST_SIDE


def looks_like_table(shape: tuple[int, ...]) -> bool:
    """Whether two axes are far likelier rows of numbers, such as flat images, than one image."""
    rows, columns = shape
    return rows != columns == _FLAT_DIGIT or rows > _MOST_ELONGATED * columns


def is_one_image(shape: tuple[int, ...]) -> bool:
    """Whether the shape is [H, W, C] or [C, H, W]."""
    return len(shape) == 3 and min(shape) in CHANNELS and sorted(shape)[1] >= _LEAST_SIDE and shape[1] != min(shape)


def image_count(shape: tuple[int, ...]) -> int:
    """How many images an array of three or more axes would be, and 0 for any other."""
    return 0 if len(shape) < 3 else 1 if is_one_image(shape) else shape[0]
