"""The classes that come with a set of images."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError, SettingError
from . import array_files
from .images import Reading
from .sources import Source, contents_of, path_of, read_with
from .torch_datasets import Items, is_dataset

_LISTED_CLASSES = 20
_NPZ_KEYS = ("labels", "y_train", "train_labels")
_NO_CLASS = re.compile(
    r"|(train|test|val|eval|dev|part|shard|batch)(ing|id|idation)?[_-]?\d*|\d{5,}", re.IGNORECASE
)  # splits and shards


@dataclass(frozen=True, eq=False)
class Labels:
    """The class of each image."""

    indices: Tensor  # int64 [n], positions in `classes`
    classes: tuple[str, ...]  # every one has at least one image


GivenLabels = Labels | Sequence[Any] | np.ndarray | Tensor


def load_labels(data: Source | Reading) -> Labels | None:
    """The labels in the order of `load_images`, or None if the source has fewer than two classes."""
    reading = Reading.of(data)
    source = reading.source
    if source is None or isinstance(source, str | PathLike):
        found = _in_files(path_of(source))
    elif is_dataset(source) and not isinstance(source, np.ndarray | Tensor):
        found = Items(source).labels()
    else:
        return None
    if found is None:
        return None
    if reading.skip_bad:
        if reading.skipped is None:
            reading.images(None)
        found = [label for place, label in enumerate(found) if place not in (reading.skipped or ())]
    try:
        return as_labels(found)
    except DataError:  # such as CelebA's 40 attributes: the data are simply not labelled by class
        return None


def as_labels(given: GivenLabels) -> Labels:
    """From one integer or name for each image. Classes are sorted, and by value where all are integers."""
    if isinstance(given, Labels):
        return given
    values = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    if values.ndim == 0 or values.size != len(values):
        raise DataError(f"labels must be one integer or name for each image, not an array of shape {values.shape}")
    distinct, indices = np.unique([_name_of(value) for value in values.ravel().tolist()], return_inverse=True)
    names = distinct.tolist()
    if len(names) < 2:
        raise DataError("labels must hold at least two classes")
    classes = sorted(names, key=int) if _are_integers(names) else names
    position = {name: index for index, name in enumerate(classes)}
    return Labels(torch.tensor([position[name] for name in names])[torch.from_numpy(indices)], tuple(classes))


def label_indices(classes: Sequence[str], given: Any) -> Tensor:
    """int64 positions in `classes`, on the CPU and in the shape of `given`: one label, or a list or tensor of them.

    A string is a class's name. An integer is the class of that name where all names are integers, and otherwise a
    position in `classes`.
    """
    values = np.asarray(given.tolist() if isinstance(given, Tensor) else given, dtype=object)
    position: dict[Any, int] = {name: index for index, name in enumerate(classes)}
    numbers = list(map(int, classes)) if _are_integers(classes) else list(range(len(classes)))
    position |= {number: index for index, number in enumerate(numbers)}
    indices = []
    for value in values.flat:
        label = value.item() if isinstance(value, Tensor | np.generic) else value
        if type(label) not in (int, str) or label not in position:
            listed = ", ".join(classes[:_LISTED_CLASSES]) + ", …" * (len(classes) > _LISTED_CLASSES)
            by_position = "" if _are_integers(classes) else f", or their positions from 0 to {len(classes) - 1}"
            raise SettingError(f"there is no class {label!r}; the classes are {listed}{by_position}")
        indices.append(position[label])
    return torch.tensor(indices, dtype=torch.int64).reshape(values.shape)


def _are_integers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]+", name) for name in names)


def _name_of(label: Any) -> str:
    if isinstance(label, bytes):
        return os.fsdecode(label)
    if isinstance(label, str):
        return label
    if isinstance(label, Real) and float(label).is_integer():
        return str(int(float(label)) if isinstance(label, float) else label * 1)
    raise DataError(f"labels must be one integer or name for each image, and one is {label!r}")


def _in_files(path: Path) -> Sequence[Any] | np.ndarray | None:
    if path.suffix.lower() == ".npz":
        with read_with(np.load, path) as arrays:
            return next((arrays[key] for key in arrays.files if key.lower() in _NPZ_KEYS), None)
    idx = array_files.find_idx(path) if path.is_dir() else path
    if idx and "idx3" in idx.name:
        stem = idx.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
        beside = [file for file in (idx.with_name(stem), idx.with_name(f"{stem}.gz")) if file.exists()]
        return read_with(array_files.read_idx, beside[0]) if beside else None
    if path.is_dir() and (batches := array_files.find_cifar(path)):
        return [label for batch in batches for label in read_with(array_files.read_cifar_batch, batch)[1]]
    with contents_of(path) as contents:
        # An image's class is the name of its folder, so train/cat and test/cat are one class.
        folders = (
            [name.rpartition("/")[0].rpartition("/")[2] for name, _ in contents] if isinstance(contents, list) else []
        )
    return None if all(_NO_CLASS.fullmatch(folder) for folder in set(folders)) else folders
