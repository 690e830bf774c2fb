"""Images that come one at a time: a first pass looks them over, and a second decodes them."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError
from tqdm import tqdm

from ..errors import DataError
from . import pictures
from .sources import Item
from .value_ranges import as_bytes, channels_first, value_range

Result = TypeVar("Result")

_IN_FLIGHT, _MOST_THREADS = 128, 16
_IN_A_TASK = 8  # handing a thread one small image costs as much as decoding it
_NAMED_SKIPS = 10


class Facts(NamedTuple):
    channels: int
    height: int
    width: int
    extremes: np.ndarray | None = None  # an array's least and greatest value


class ItemReader:
    def __init__(
        self,
        items: Iterable[tuple[str, Item | Exception]],
        skip_bad: bool,
        progress: bool,
        span: tuple[float, float] | None,
    ) -> None:
        self._items, self._skip_bad, self._progress = items, skip_bad, progress
        self.bad: dict[int, str] = {}  # each skipped item's place, and its name with the reason
        self.facts = list(
            self._each(
                partial(_facts_of, decodes=skip_bad), "checking", len(items) if isinstance(items, list) else None
            )
        )
        extremes = [facts.extremes for facts in self.facts if facts.extremes is not None]
        if len({array.dtype.kind.replace("i", "u") for array in extremes}) > 1:
            kinds = " and ".join(sorted({str(array.dtype) for array in extremes}))
            raise DataError(f"its items mix {kinds}, whose ranges differ; give them all one type")
        self.value_range = span or (value_range(np.stack(extremes)) if extremes else (0, 255))

    def decode_into(self, out: np.ndarray, pads: bool) -> None:
        """Fill uint8 [len(facts), C, S, S]."""

        def decoded(item: Item) -> np.ndarray:
            if isinstance(item, np.ndarray):
                item = pictures.from_pixels(as_bytes(channels_first(item[None])[0], *self.value_range))
            if isinstance(item, Image.Image):
                return pictures.to_pixels(item, out.shape[1], (out.shape[2], out.shape[3]), pads)
            with item() as file:
                return pictures.to_pixels(pictures.opened(file), out.shape[1], (out.shape[2], out.shape[3]), pads)

        count = 0
        for count, pixels in enumerate(self._each(decoded, "decoding", len(out)), 1):
            out[min(count, len(out)) - 1] = pixels
        if count != len(out):
            raise DataError(f"it gave {len(out):,} items the first time and {count:,} the second")
        if self.bad:
            warnings.warn(f"skipped {len(self.bad):,} bad images: {self._skips()}", stacklevel=2)

    def _each(self, work: Callable[[Item], Result], label: str, total: int | None) -> Iterator[Result]:
        """Results in order, from a pool of threads: Pillow lets go of the interpreter while it decodes."""

        def attempt(item: Item | Exception) -> Result | Exception:
            try:
                return item if isinstance(item, Exception) else work(item)
            except Exception as error:  # decoders raise errors of many types
                return error

        source, any_good = iter(self._items), False
        wanted = ((place, name, item) for place, (name, item) in enumerate(source) if place not in self.bad)
        with (
            ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool,
            tqdm(desc=label, total=total, unit="image", delay=1, leave=False, disable=not self._progress) as bar,
            closing(source) if isinstance(source, Generator) else nullcontext(),
        ):
            while chunk := list(islice(wanted, _IN_FLIGHT)):
                places, names, items = zip(*chunk, strict=True)
                tasks = (items[first : first + _IN_A_TASK] for first in range(0, len(items), _IN_A_TASK))
                results = chain.from_iterable(pool.map(lambda task: list(map(attempt, task)), tasks))
                for place, name, result in zip(places, names, results, strict=True):
                    if isinstance(result, Exception):
                        self._reject(place, name, result)
                    else:
                        any_good = True
                        yield result
                bar.update(len(chunk))
        if not any_good:
            raise DataError(f"it holds no images that can be read{': ' * bool(self.bad)}{self._skips()}")

    def _reject(self, place: int, name: str, error: Exception) -> None:
        why = "it is damaged, or in no format that Pillow knows" if isinstance(error, UnidentifiedImageError) else error
        if not self._skip_bad:
            raise DataError(f"{name}: {why}. To leave bad images out, use skip_bad (--skip-bad)") from error
        self.bad[place] = f"{name} ({why})"

    def _skips(self) -> str:
        listed = list(islice(self.bad.values(), _NAMED_SKIPS))
        return ", ".join(listed + ["…"] * (len(self.bad) > _NAMED_SKIPS))


def _facts_of(item: Item, decodes: bool) -> Facts:
    """With `decodes` every fault shows now, so that an image that will be skipped has no say in the set's shape."""
    if isinstance(item, np.ndarray):
        _, channels, height, width = channels_first(item[None]).shape
        if item.dtype.kind == "f" and not np.isfinite(item).all():
            raise DataError("it holds NaN or infinity")
        return Facts(channels, height, width, np.array([item.min(), item.max()]))
    if isinstance(item, Image.Image):
        return Facts(pictures.channels_of(item), item.height, item.width)
    with item() as file:
        image = pictures.opened(file)
        if image.format == "PNG":  # its checksums, which decoding does not read
            image.verify()
            image = pictures.opened(file)
        facts = Facts(pictures.channels_of(image), image.height, image.width)
        if decodes:
            pictures.to_pixels(image, facts.channels, (1, 1), pads=False)
        return facts
