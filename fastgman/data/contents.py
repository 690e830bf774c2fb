"""What every kind of source comes to: images and labels, each read only when it is asked for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np
from PIL import Image

from ..errors import DataError
from .array_layout import channels_first
from .messages import parsing

Opener = Callable[[], BinaryIO]
Files = dict[str, Opener]  # by their paths within a folder or an archive, with "/" between the parts
Item = Opener | Image.Image | np.ndarray  # one image
Items = Iterable[tuple[str, Item | Exception]]  # named; one that fails comes as its error, so that it can be skipped


class RawLabels(NamedTuple):
    """Labels as a source stores them."""

    values: Any  # a sequence or an array, with an entry for each image
    names: Sequence[Any] | None = None  # of the classes, where the values are positions


@dataclass(frozen=True)
class Contents:
    """An opened source."""

    images: Callable[[], np.ndarray | Items]  # one array, or items that can be gone through twice
    labels: Callable[[], RawLabels | None] = lambda: None
    count: int | None = None  # of images, where that is known before they are read


@dataclass(frozen=True)
class Stream:
    """Items that are made afresh for each pass, so that they are never all in memory."""

    start: Callable[[], Iterator[tuple[str, Item | Exception]]]

    def __iter__(self) -> Iterator[tuple[str, Item | Exception]]:
        return self.start()


def no_images(why: str) -> Contents:
    """A sound file of other data. In a folder it is passed over, and alone it is refused."""

    def refuse() -> NoReturn:
        raise DataError(why)

    return Contents(refuse, count=0)


def _items_of(name: str, stack: np.ndarray) -> Iterator[tuple[str, Item]]:
    try:
        images = channels_first(np.asarray(stack))  # a plain array, which is quicker to index than a memory map
    except DataError as error:
        raise DataError(f"{name}: {error}") from error
    return ((f"{name}, image {index}", image) for index, image in enumerate(images))


def joined(parts: dict[str, Contents]) -> Contents:
    """The shards of one set, by name, in order."""
    if len(parts) == 1:
        return next(iter(parts.values()))

    def items() -> Iterator[tuple[str, Item | Exception]]:
        for name, part in parts.items():
            with parsing(name):
                images = part.images()
                if isinstance(images, np.ndarray):
                    yield from _items_of(name, images)
                else:
                    yield from images

    def labels() -> RawLabels | None:
        found = {name: labels for name, part in parts.items() if (labels := part.labels()) is not None}
        if not found:
            return None
        for name, part in parts.items():
            if name not in found or len(found[name].values) != part.count:
                raise DataError(f"{name} lacks a label for each image, which other files have")
        values = [value for labels in found.values() for value in labels.values]
        return RawLabels(values, next(iter(found.values())).names)

    return Contents(lambda: Stream(items), labels, sum(part.count or 0 for part in parts.values()))
