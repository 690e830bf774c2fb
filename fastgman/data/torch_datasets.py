"""The items of a torch Dataset, or of any sequence."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import count
from math import prod
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from ..errors import DataError
from ..utils.devices import CPU, seeded

_IMAGE_KEYS = ("image", "img", "pixel_values")


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def is_dataset(source: Any) -> bool:
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, Mapping | bytes)
    return indexed or isinstance(source, IterableDataset)


class Items:
    """Yields (name, image or array). Every pass is the same, even through random transforms, so a run can resume."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[tuple[str, Image.Image | np.ndarray | Exception]]:
        """An item that fails is yielded as its error, so that it can be skipped."""
        return self._each(_unlabelled)

    def labels(self) -> list[Any] | None:
        found = []
        with closing(self._each(_label)) as labels:
            for _, label in labels:
                if label is None or isinstance(label, Exception):
                    return None
                found.append(label)
        return found

    def _each(self, take: Callable[[Any], Any]) -> Generator[tuple[str, Any], None, None]:
        dataset = self._dataset
        with seeded(0, CPU):
            stream = iter(dataset) if isinstance(dataset, IterableDataset) else None
            for index in range(len(dataset)) if stream is None else count():
                try:
                    item = take(dataset[index] if stream is None else next(stream))
                except StopIteration:
                    return
                except Exception as error:  # the dataset's own code may raise anything
                    if stream is not None:  # a stream cannot go on after an error
                        raise DataError(f"item {index}: {error}") from error
                    item = error
                yield f"item {index}", item


def _label(item: Any) -> Any:
    """An integer or a name, or None."""
    label = (
        item.get("label")
        if isinstance(item, Mapping)
        else item[1]
        if isinstance(item, tuple | list) and len(item) > 1
        else None
    )
    if isinstance(label, torch.Tensor | np.ndarray | np.generic):
        label = label.item() if prod(label.shape) == 1 else None
    return label if isinstance(label, int | float | str) else None


def _unlabelled(item: Any) -> Image.Image | np.ndarray:
    if isinstance(item, Mapping):
        keys = [key for key in _IMAGE_KEYS if key in item]
        if not keys:
            raise DataError(f"it has none of the keys {', '.join(_IMAGE_KEYS)}")
        item = item[keys[0]]
    elif isinstance(item, tuple | list) and item and isinstance(item[0], Image.Image | np.ndarray | torch.Tensor):
        item = item[0]
    if isinstance(item, torch.Tensor):
        item = as_numpy(item)
    if not isinstance(item, Image.Image | np.ndarray):
        raise DataError(
            f"it must be a PIL image, an array or a tensor, alone or before a label, not {type(item).__name__}"
        )
    return item.copy()  # a dataset may reuse its buffer, and decoding turns an image in place
