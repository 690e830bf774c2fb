"""The items of a torch Dataset, or of any sequence, without their labels."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from ..devices import CPU, seeded
from ..errors import DataError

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

    def __iter__(self) -> Iterator[tuple[str, Image.Image | np.ndarray]]:
        dataset, index = self._dataset, 0
        with seeded(0, CPU):
            try:
                for item in (
                    dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))
                ):
                    yield f"item {index}", _unlabelled(item)
                    index += 1
            except Exception as error:  # the dataset's own code may raise anything
                raise DataError(f"item {index}: {error}") from error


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
