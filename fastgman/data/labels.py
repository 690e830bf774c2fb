"""The classes that come with a set of images."""

import os
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError, SettingError
from ..utils.devices import CPU
from .images import Reading
from .messages import readable
from .sources import Source, contents_of

_LISTED_CLASSES = 20


@dataclass(frozen=True, eq=False)
class Labels:
    """The class of each image."""

    indices: Tensor  # int64 [n], positions in `classes`
    classes: tuple[str, ...]  # every one has at least one image


GivenLabels = Labels | Sequence[Any] | np.ndarray | Tensor


def load_labels(data: Source | Reading) -> Labels | None:
    """The labels in the order of `load_images`, or None if the source has fewer than two classes.

    Labels that are there and are not one class for each image raise a DataError.
    """
    reading = Reading.of(data)
    if reading.skip_bad and reading.skipped is None:
        reading.images(None)
    skipped = reading.skipped or ()
    with contents_of(reading.source) as contents:
        try:
            if (found := contents.labels()) is None:
                return None
            values = [value for place, value in enumerate(_as_list(found.values)) if place not in skipped]
            labels = _classified(values, found.names)
        except DataError as error:
            remedy = "Mend them, give labels, or choose a metric that needs none"
            raise DataError(f"its labels cannot be used: {error}. {remedy}") from error.__cause__
    return labels if len(labels.classes) > 1 else None


def as_labels(given: GivenLabels) -> Labels:
    """From one integer, name or one-hot row for each image. Classes are sorted, by value where all are integers."""
    labels = given if isinstance(given, Labels) else _classified(_as_list(given), None)
    if len(labels.classes) < 2:
        raise DataError("labels must hold at least two classes")
    return labels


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
    return torch.tensor(indices, dtype=torch.int64, device=CPU).reshape(values.shape)


def _as_list(values: Any) -> list[Any]:
    if hasattr(values, "iloc"):  # from pandas, whose tables would give the names of their columns
        values = values.to_numpy()
    entries = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(entries, str | bytes | Mapping | Set) or not isinstance(entries, Iterable):
        raise DataError(f"labels must be one integer or name for each image, not one {type(entries).__name__}")
    return list(entries)


def _classified(values: list[Any], names: Sequence[Any] | None) -> Labels:
    """With `names`, integers are positions in those, and the classes keep that order."""
    labels = [value if type(value) in (int, str) else _plain(value, place) for place, value in enumerate(values)]
    distinct = set(labels)
    if "" in distinct:
        raise DataError(f"image {labels.index(''):,} has an empty label")
    name_of = {label: _as_name(label) for label in distinct}
    order = sorted(set(name_of.values()))
    if names is not None and len(distinct) > 1 and all(isinstance(label, int) for label in distinct):
        known = [_as_name(name) for name in names]
        if len(known) > 1 and min(distinct) < 0:  # type: ignore[operator]
            raise DataError(f"image {labels.index(min(distinct)):,} has the label {min(distinct)}, which means none")
        if max(distinct) < len(known) == len(set(known)):  # type: ignore[operator]
            name_of = {label: known[int(label)] for label in sorted(distinct)}
            order = list(name_of.values())
    classes = sorted(order, key=int) if _are_integers(order) else order
    position = {name: index for index, name in enumerate(classes)}
    indices = [position[name_of[label]] for label in labels]
    return Labels(torch.tensor(indices, dtype=torch.int64, device=CPU), tuple(classes))


def _plain(label: Any, place: int) -> int | str:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple) and len(label) == 1:
        return _plain(label[0], place)
    if isinstance(label, list | tuple) and label.count(1) == 1 and label.count(0) == len(label) - 1:
        return label.index(1)
    if isinstance(label, bytes | str):
        return os.fsdecode(label)
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    found = "none" if label is None else reprlib.repr(label)
    raise DataError(f"labels must be one integer or name for each image, and image {place:,} has {found}")


def _as_name(label: Any) -> str:
    """The same on every system: macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", readable(os.fsdecode(label) if isinstance(label, bytes) else str(label)))


def _are_integers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]+", name) for name in names)
