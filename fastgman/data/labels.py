"""The classes that come with a set of images."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError
from . import array_files
from .datasets import Items, is_dataset
from .images import Reading
from .sources import Source, contents_of, path_of, read_with

_NPZ_KEYS = ("labels", "y_train", "train_labels")
_NO_CLASS = re.compile(
    r"|(train|test|val|eval|dev|part|shard|batch)(ing|id|idation)?[_-]?\d*|\d{5,}", re.IGNORECASE
)  # splits and shards


def load_labels(data: Source | Reading) -> Tensor | None:
    """int64 [n] in the order of `load_images`, or None if the source has fewer than two classes."""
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
        return as_classes(found)
    except DataError:  # such as CelebA's 40 attributes: the data are simply not labelled by class
        return None


def as_classes(labels: Sequence[Any] | np.ndarray | Tensor) -> Tensor:
    """Integers or names, one for each image -> int64 [n] from 0."""
    values = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
    if (
        values.size != len(values)
        or values.dtype.kind not in "buiUSf"
        or (values.dtype.kind == "f" and (values % 1).any())
    ):
        raise DataError(f"labels must be one integer or name for each image, not {values.dtype} {values.shape}")
    names, classes = np.unique(values.ravel(), return_inverse=True)
    if len(names) < 2:
        raise DataError("labels must hold at least two classes")
    return torch.from_numpy(classes).long()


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
