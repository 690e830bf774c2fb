"""The items of a torch Dataset, or of any sequence."""

import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from ..errors import DataError
from ..utils.devices import CPU, seeded
from .contents import Contents, RawLabels, Stream

IMAGE_KEYS = ("image", "img", "pixel_values")
LABEL_KEYS = ("label", "labels", "fine_label")

_NO_CLASS = object()  # in place of a target such as a mask, boxes or several attributes


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def is_dataset(source: Any) -> bool:
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, Mapping | bytes)
    return indexed or isinstance(source, IterableDataset)


def contents_of_dataset(dataset: Any) -> Contents:
    """Every pass is the same, even through random transforms, so that a run can resume."""
    length = None if isinstance(dataset, IterableDataset) else len(dataset)
    return Contents(lambda: Stream(lambda: _each(dataset, _image)), lambda: _labels(dataset), length)


def _each(dataset: Any, take: Callable[[Any], Any]) -> Generator[tuple[str, Any], None, None]:
    """The name of each item, and the part that `take` picks of it, or else the error."""
    with seeded(0, CPU):
        stream = iter(dataset) if isinstance(dataset, IterableDataset) else None
        for index in range(len(dataset)) if stream is None else count():
            try:
                item = take(dataset[index] if stream is None else next(stream))
            except Exception as error:  # the dataset's own code may raise anything
                if stream is not None and isinstance(error, StopIteration):
                    return
                if stream is not None:  # a stream cannot go on after an error
                    raise DataError(f"item {index}: {error}") from error
                item = error
            yield f"item {index}", item


def _image(item: Any) -> Image.Image | np.ndarray:
    if isinstance(item, Mapping):
        keys = [key for key in IMAGE_KEYS if key in item]
        if not keys:
            raise DataError(f"it has none of the keys {', '.join(IMAGE_KEYS)}")
        item = item[keys[0]]
    elif isinstance(item, tuple | list) and item and isinstance(item[0], Image.Image | np.ndarray | torch.Tensor):
        item = item[0]
    if isinstance(item, torch.Tensor):
        item = as_numpy(item)
    if not isinstance(item, Image.Image | np.ndarray):
        raise DataError(
            f"it must be a PIL image, an array or a tensor, alone or before a label, not {type(item).__name__}"
        )
    return item.copy()  # a dataset may reuse its buffer


def _labels(dataset: Any) -> RawLabels | None:
    """An item that fails leaves its error in place of its label."""
    with closing(_each(dataset, _target)) as targets:
        values = [target for _, target in targets]
    present = [value for value in values if value is not None and not isinstance(value, Exception)]
    if not present:
        return None
    if 2 * present.count(_NO_CLASS) > len(present):
        warnings.warn("the Dataset's targets are not one class for each image, so it has no labels", stacklevel=2)
        return None
    if _NO_CLASS in present:
        raise DataError(f"the target of item {values.index(_NO_CLASS):,} is not one class, as most are")
    return RawLabels(values, _class_names(dataset))


def _target(item: Any) -> Any:
    """A number, a name, a one-hot list, None or _NO_CLASS."""
    if isinstance(item, Mapping):
        target = next((item[key] for key in LABEL_KEYS if key in item), None)
    else:
        target = item[1] if isinstance(item, tuple | list) and len(item) > 1 else None
    if isinstance(target, torch.Tensor | np.ndarray | np.generic):
        target = target.tolist() if target.ndim <= 1 else _NO_CLASS
    if isinstance(target, list | tuple) and len(target) == 1:
        target = target[0]
    if isinstance(target, list | tuple) and all(isinstance(entry, int | float) for entry in target):
        return target if target.count(1) == 1 and target.count(0) == len(target) - 1 else _NO_CLASS
    return target if target is None or isinstance(target, int | float | str | bytes) else _NO_CLASS


def _class_names(dataset: Any) -> Sequence[Any] | None:
    """From torchvision's `classes`, or Hugging Face's `features`."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        return next((getattr(features[key], "names", None) for key in LABEL_KEYS if key in features), None)
    if getattr(dataset, "target_transform", None) is not None:  # which may give the labels another meaning
        return None
    classes = getattr(dataset, "classes", None)
    return list(classes) if isinstance(classes, list | tuple | np.ndarray) else None
